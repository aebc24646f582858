//! One execution, from its instruction to its result.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_model::Timestamp;
use drover_model::jobs::{REBOOT, SHELL};
use drover_runner::{Account, Capture, End, Process, Program, Spec};
use drover_schema::{
    Attachment, Captured, Ending, Instruct, OutputRequest, OutputSlice, Reinstruct, slice_output,
};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

/// For each of stdout and stderr: half from the start, half from the end.
const KEPT_OUTPUT_BYTES: usize = 1 << 20;

/// What every execution on this host shares.
#[derive(Clone)]
pub struct Surroundings {
    pub attachment: Attachment,
    pub own_account: Account,
    pub output_grew: Arc<Notify>,
}

#[derive(Clone)]
pub struct LiveOutput(Arc<Mutex<[Capture; 2]>>);

impl LiveOutput {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new([(); 2].map(|()| Capture::new(KEPT_OUTPUT_BYTES)))))
    }

    pub fn total(&self) -> i64 {
        self.0.lock().iter().map(|capture| capture.total() as i64).sum()
    }

    pub fn slice(&self, request: &OutputRequest) -> OutputSlice {
        let capture = &mut self.0.lock()[usize::from(request.stderr)];
        let total = capture.total() as i64;
        let (head, tail) = capture.head_and_tail();
        slice_output(head, tail, total, request.offset, request.limit as usize)
    }

    fn captured(&self) -> [Option<Captured>; 2] {
        self.0.lock().each_mut().map(|capture| {
            let total = capture.total() as i64;
            let (head, tail) = capture.head_and_tail();
            (total > 0).then(|| Captured { head: head.to_vec(), tail: tail.to_vec(), total })
        })
    }
}

pub fn not_run(instruct: &Instruct, ending: Ending, why: impl Into<String>) -> Reinstruct {
    Reinstruct { error: Some(why.into()), ..Reinstruct::answering(instruct, ending) }
}

pub async fn run(
    instruct: Instruct,
    host: Surroundings,
    output: LiveOutput,
    cancel: oneshot::Receiver<()>,
) -> Reinstruct {
    let began = Instant::now();
    let (process, user) = match start(&instruct, &host).await {
        Ok(started) => started,
        Err(error) => return not_run(&instruct, Ending::NOT_STARTED, format!("not started: {error:#}")),
    };
    let end = process.wait(cancel, |stream, bytes| {
        output.0.lock()[stream as usize].push(bytes);
        host.output_grew.notify_one();
    });
    let (ending, exit_code, error) = match end.await {
        Ok(End::Exited(code)) => (Ending::EXITED, Some(code), None),
        Ok(End::Signalled(signal)) => {
            (Ending::EXITED, Some(128 + signal), Some(format!("killed by signal {signal}")))
        }
        Ok(End::TimedOut) => (Ending::TIMED_OUT, None, None),
        Ok(End::Cancelled) => (Ending::CANCELLED, None, None),
        Err(error) => (Ending::LOST, None, Some(format!("the keeper lost track of the process: {error}"))),
    };
    let [stdout, stderr] = output.captured();
    let costtime = Some(began.elapsed().as_millis().try_into().unwrap_or(i32::MAX));
    Reinstruct {
        costtime,
        exit_code,
        error,
        stdout,
        stderr,
        user: Some(user),
        ..Reinstruct::answering(&instruct, ending)
    }
}

async fn start(instruct: &Instruct, host: &Surroundings) -> anyhow::Result<(Process, String)> {
    let mut parameters = instruct.param.clone().unwrap_or_default();
    let program = match instruct.instruct.as_deref().unwrap_or_default() {
        SHELL => parameters
            .remove("command")
            .map(Program::Command)
            .or_else(|| parameters.remove("script").map(Program::Script)),
        REBOOT => Some(Program::Command(host.attachment.reboot_command.clone())),
        module => bail!("this agent has no module `{module}`"),
    };
    let account = match instruct.run_as.clone().filter(|name| *name != host.own_account.name) {
        Some(name) => tokio::task::spawn_blocking(move || Account::named(&name)).await??,
        None => host.own_account.clone(),
    };
    let variables =
        parameters.into_iter().map(|(name, value)| (format!("DROVER_PARAM_{}", name.to_uppercase()), value));
    let job_id = instruct.job_id.clone().unwrap_or_default();
    let variables = variables
        .chain(instruct.variables.clone().unwrap_or_default())
        .chain(
            instruct
                .slot
                .iter()
                .map(|slot| ("DROVER_SCHEDULED_AT".into(), Timestamp(slot.scheduled_ms).to_string())),
        )
        .chain([("DROVER_HOST".into(), host.attachment.host_name.clone()), ("DROVER_JOB_ID".into(), job_id)]);
    let user = account.name.clone();
    let spec = Spec {
        program: program.context("`shell` needs `command` or `script`")?,
        account,
        variables: variables.collect(),
        marker: ("DROVER_EXECUTION_ID".into(), instruct.execution_id().into()),
        timeout: Duration::from_millis(
            instruct.timeout_ms.context("the instruction has no timeout")?.try_into()?,
        ),
    };
    Ok((Process::start(spec)?, user))
}
