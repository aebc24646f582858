//! One execution, from its instruction to its result.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use drover_model::Timestamp;
use drover_model::jobs::{GET, PUT, REBOOT, SHELL, UPDATE};
use drover_runner::{Account, Called, End, Limits, Output, Part, Pools, Process, Program, Spec, variables};
use drover_schema::{Attachment, Configuration, Ending, Instruct, Reinstruct};
use futures_util::FutureExt;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use super::cache::Cache;
use super::live_output::LiveOutput;
use super::transfer::Uplink;
use super::update::Updates;
use super::{os, policy};

/// What every execution on this host shares.
#[derive(Clone)]
pub struct Surroundings {
    pub attachment: Arc<Attachment>,
    pub configuration: Arc<Configuration>,
    pub own_account: Account,
    pub output_grew: Arc<Notify>,
    pub uplink: Uplink,
    pub cache: Arc<Cache>,
    pub pools: Pools,
    pub updates: Arc<Updates>,
}

pub fn not_run(instruct: &Instruct, ending: Ending, why: impl Into<String>) -> Reinstruct {
    Reinstruct { error: Some(why.into()), ..Reinstruct::answering(instruct, ending) }
}

type Cancel = futures_util::future::Shared<oneshot::Receiver<()>>;

struct Execution<'a> {
    instruct: Instruct,
    host: &'a Surroundings,
    output: &'a LiveOutput,
    account: Account,
    deadline: Instant,
    cancel: Cancel,
}

/// `Err` within `Ok`: it started, and the keeper lost track of it.
type Outcome = anyhow::Result<std::io::Result<Called>>;

pub async fn run(
    instruct: Instruct,
    host: Surroundings,
    output: LiveOutput,
    cancel: oneshot::Receiver<()>,
) -> Reinstruct {
    let (began, bare, cancel) = (Instant::now(), instruct.without_parameters(), cancel.shared());
    let outcome = async {
        let execution = Execution::prepare(instruct, &host, &output, cancel.clone()).await?;
        anyhow::Ok((execution.account.name.clone(), execution.perform().await?))
    };
    let (user, called) = match outcome.await {
        Ok(started) => started,
        Err(_) if cancel.peek().is_some() => {
            return not_run(&bare, Ending::CANCELLED, "cancelled before it started");
        }
        Err(error) => {
            return not_run(&bare, Ending::NOT_STARTED, output.masked(&format!("not started: {error:#}")));
        }
    };
    let (ending, exit_code, error) = match called {
        Ok(Called { end: End::Exited(code), error }) => (Ending::EXITED, Some(code), error),
        Ok(Called { end: End::Signalled(signal), .. }) => {
            (Ending::EXITED, Some(128 + signal), Some(format!("killed by signal {signal}")))
        }
        Ok(Called { end: End::TimedOut, .. }) => (Ending::TIMED_OUT, None, None),
        Ok(Called { end: End::Cancelled, .. }) => (Ending::CANCELLED, None, None),
        Err(error) => (Ending::LOST, None, Some(format!("the keeper lost track of the process: {error}"))),
    };
    let [stdout, stderr] = output.finish();
    let costtime = Some(began.elapsed().as_millis().try_into().unwrap_or(i32::MAX));
    let error = error.map(|error| drover_model::names::shorten(&output.masked(&error), 4000));
    Reinstruct {
        costtime,
        exit_code,
        error,
        stdout,
        stderr,
        user: Some(user),
        ..Reinstruct::answering(&bare, ending)
    }
}

impl<'a> Execution<'a> {
    async fn prepare(
        mut instruct: Instruct,
        host: &'a Surroundings,
        output: &'a LiveOutput,
        cancel: Cancel,
    ) -> anyhow::Result<Self> {
        let timeout =
            Duration::from_millis(instruct.timeout_ms.context("the instruction has no timeout")?.try_into()?);
        ensure!(
            instruct.config_version.unwrap_or_default() <= host.configuration.version,
            "this host lacks the settings that it was issued under"
        );
        let own = [
            ("DROVER_HOST", Some(host.attachment.host_name.clone())),
            ("DROVER_JOB_ID", instruct.job_id.clone()),
            ("DROVER_EXECUTION_ID", instruct.id.clone()),
            (
                "DROVER_SCHEDULED_AT",
                instruct.slot.as_ref().map(|slot| Timestamp(slot.scheduled_ms).to_string()),
            ),
        ];
        let variables = instruct.variables.get_or_insert_default();
        variables.extend(
            host.configuration
                .variables
                .clone()
                .into_iter()
                .chain(own.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))),
        );
        policy::check(host.attachment.allowed_modules.as_ref(), &instruct)?;
        let account = match instruct.run_as.clone().filter(|name| *name != host.own_account.name) {
            Some(name) => tokio::task::spawn_blocking(move || Account::named(&name)).await??,
            None => host.own_account.clone(),
        };
        Ok(Self { instruct, host, output, account, deadline: Instant::now() + timeout, cancel })
    }

    fn sink(&self, stream: Output, bytes: &[u8]) {
        self.output.push(stream, bytes);
        self.host.output_grew.notify_one();
    }

    fn spec(&self, program: Program) -> Spec {
        let marker = ("DROVER_EXECUTION_ID".into(), self.instruct.execution_id().into());
        Spec {
            program,
            account: self.account.clone(),
            variables: variables(&self.instruct),
            marker,
            input: None,
            sandbox: None,
        }
    }

    async fn wait(&self, process: Process) -> std::io::Result<Called> {
        let end = process
            .wait(self.deadline, self.cancel.clone(), |stream, bytes| self.sink(stream, bytes))
            .await?;
        Ok(Called { end, error: None })
    }

    async fn perform(mut self) -> Outcome {
        let program = match self.instruct.instruct.clone().unwrap_or_default().as_str() {
            SHELL => {
                let params = self.instruct.param.get_or_insert_default();
                let program = params
                    .remove("command")
                    .map(Program::Command)
                    .or_else(|| params.remove("script").map(Program::Script));
                program.context("`shell` needs `command` or `script`")?
            }
            REBOOT => Program::Command(self.host.attachment.reboot_command.clone()),
            module @ (PUT | GET) => return self.transfer(module).await,
            UPDATE => return self.update().await,
            module => return self.call_worker(module).await,
        };
        Ok(self.wait(Process::start(self.spec(program))?).await)
    }

    async fn in_time<T>(&self, fetching: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        tokio::select! {
            fetched = fetching => fetched,
            _ = self.cancel.clone() => Err(anyhow!("cancelled")),
            () = sleep_until(self.deadline) => Err(anyhow!("it did not arrive in time")),
        }
    }

    async fn update(&self) -> Outcome {
        ensure!(
            self.account.name == self.host.own_account.name,
            "an update runs only as the agent's own user"
        );
        let replaced = match self.in_time(self.host.updates.stage(&self.instruct, &self.host.uplink)).await? {
            Some(staged) => staged.swap().await.map(Some),
            None => Ok(None),
        };
        Ok(Ok(match replaced {
            Ok(replaced) => {
                let version = self.instruct.build.as_ref().map(|build| &build.version);
                let report =
                    serde_json::json!({"changed": replaced.is_some(), "from": replaced, "version": version});
                self.sink(Output::Stdout, format!("{report}\n").as_bytes());
                Called { end: End::Exited(0), error: None }
            }
            Err(error) => Called { end: End::Exited(1), error: Some(format!("{error:#}")) },
        }))
    }

    async fn call_worker(mut self, name: &str) -> Outcome {
        let package = self
            .instruct
            .module_package
            .take()
            .with_context(|| format!("this agent has no module `{name}`"))?;
        let module = self
            .in_time(self.host.cache.install(&package, &self.host.uplink))
            .await
            .context("cannot fetch the module")?;
        ensure!(module.name == name, "the package is of another module, `{}`", module.name);
        let limits = Limits { account: self.account.clone(), sandbox: None, deadline: self.deadline };
        Ok(Ok(self
            .host
            .pools
            .call(&module, Part::Worker(&self.instruct), limits, self.cancel.clone(), |stream, bytes| {
                self.sink(stream, bytes)
            })
            .await?))
    }

    async fn transfer(&self, module: &str) -> Outcome {
        let mut spec = self.spec(Program::Exec(
            vec![os::own_program()?.to_string_lossy().into(), format!("--file-helper={module}")],
            None,
        ));
        let content = self.instruct.content.clone().unwrap_or_default();
        spec.variables.push(("DROVER_SIZE".into(), content.size.to_string()));
        let (process, channel) = Process::start_with_channel(spec)?;
        let (uplink, tell) = (&self.host.uplink, |line: String| self.sink(Output::Stderr, line.as_bytes()));
        let moving = async {
            match module {
                PUT => uplink.feed(&content, channel, tell).await.map(|()| None),
                _ => uplink.upload(self.instruct.execution_id(), channel, tell).await.map(Some),
            }
        };
        // The helper says little, and it ends when its pipes are dropped.
        let moved = tokio::select! {
            moved = moving => Ok(moved),
            _ = self.cancel.clone() => Err(End::Cancelled),
            () = sleep_until(self.deadline) => Err(End::TimedOut),
        };
        Ok(self.wait(process).await.map(|called| match moved {
            Ok(Ok(Some((digest, size)))) if called.end == End::Exited(0) => {
                self.sink(
                    Output::Stdout,
                    format!("{}\n", serde_json::json!({"digest": digest, "size": size})).as_bytes(),
                );
                called
            }
            // It reports only once the file is in place, and then a cancel has come too late.
            _ if module == PUT && self.output.has_stdout() => Called { end: End::Exited(0), error: None },
            Ok(Ok(_)) => called,
            Ok(Err(error)) => Called { end: End::Exited(1), error: Some(format!("{error:#}")) },
            Err(end) => Called { end, error: None },
        }))
    }
}
