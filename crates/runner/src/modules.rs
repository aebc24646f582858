//! A call of one part of a module. Shell gets a process each time; the other languages stay warm in pools.

use std::collections::{BTreeMap, HashMap};
use std::env::consts::EXE_SUFFIX;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_model::modules::{Language, Manifest, WINDOWS_WORKER};
use drover_schema::{Failure, Instruct, Reinstruct, message};
use parking_lot::Mutex;
use thrift::protocol::TMessageType;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};

use crate::{Account, Capture, Channel, End, Output, Process, Program, Sandbox, Spec, os};

const IDLE_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 8 << 20;
const ASK_TIME: Duration = Duration::from_secs(15);
const KEPT_LOG_BYTES: usize = 3000;
const FAILURE_FIELD: i16 = 1;

/// One version of a module, unpacked.
pub struct Installed {
    pub name: String,
    pub folder: PathBuf,
    pub language: Language,
    pub interpreter: String,
}

pub enum Part<'a> {
    Worker(&'a Instruct),
    Processor(&'a Reinstruct),
    Tasker,
}

pub struct Limits {
    pub account: Account,
    pub sandbox: Option<Sandbox>,
    pub deadline: Instant,
}

pub struct Called {
    pub end: End,
    pub error: Option<String>,
}

struct Warm {
    process: Process,
    channel: Channel,
    calls: i32,
    idle_since: Instant,
    /// Shows that its folder is in use.
    _module: Arc<Installed>,
}

/// By folder, user and secrets, since a process can let slip what an earlier call gave it.
type Key = (PathBuf, String, Option<BTreeMap<String, String>>);

#[derive(Clone, Default)]
pub struct Pools(Arc<Mutex<HashMap<Key, Vec<Warm>>>>);

/// An instruction's parameters, variables and secrets, as a process gets them.
pub fn variables(instruct: &Instruct) -> Vec<(String, String)> {
    let params = instruct
        .param
        .iter()
        .flatten()
        .map(|(name, value)| (format!("DROVER_PARAM_{}", name.to_uppercase()), value.clone()));
    let others = instruct
        .variables
        .iter()
        .chain(&instruct.secrets)
        .flatten()
        .map(|(name, value)| (name.clone(), value.clone()));
    params.chain(others).collect()
}

impl Warm {
    /// Closing its channel is what tells it to exit.
    fn retire(self) {
        tokio::spawn(self.process.wait(Instant::now() + IDLE_TIME, std::future::pending::<()>(), |_, _| {}));
    }
}

impl Part<'_> {
    fn name(&self) -> &'static str {
        match self {
            Self::Worker(_) => "Worker",
            Self::Processor(_) => "Processor",
            Self::Tasker => "Tasker",
        }
    }

    fn instruct(&self) -> Option<&Instruct> {
        if let Self::Worker(instruct) = self { Some(instruct) } else { None }
    }

    /// A cron's run gets a process of its own, by whose variable a later keeper can tell that it goes on.
    fn cron_run(&self) -> Option<&str> {
        self.instruct().filter(|instruct| instruct.slot.is_some()).map(Instruct::execution_id)
    }

    fn frame(&self, sequence: i32) -> Vec<u8> {
        let name = format!("{}:exec", self.name());
        match self {
            Self::Worker(instruct) => message::with_value(&name, TMessageType::Call, sequence, *instruct),
            Self::Processor(result) => message::with_value(&name, TMessageType::Call, sequence, *result),
            Self::Tasker => message::empty(&name, TMessageType::Call, sequence),
        }
    }
}

/// Whether there is a program of this name or path.
pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(format!("{program}{EXE_SUFFIX}")).is_file())
}

/// The languages whose usual interpreter is here.
pub fn runtimes() -> Vec<Language> {
    let program = |language: Language| {
        if language == Language::Shell { os::INTERPRETER } else { language.interpreter() }
    };
    Language::ALL.iter().copied().filter(|language| is_installed(program(*language))).collect()
}

impl Installed {
    pub fn new(manifest: &Manifest, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            name: manifest.name.clone(),
            folder,
            language: manifest.language,
            interpreter: manifest.program().into(),
        })
    }

    fn spec(&self, part: &Part, limits: &Limits) -> Spec {
        let script = self.language.file_of(part.name());
        let arguments: &[&str] = match self.language {
            Language::Shell => &[&script],
            Language::Python => &["-B", "drover.py"],
            Language::Java => &[
                "-XX:+UseSerialGC",
                "-XX:TieredStopAtLevel=1",
                "-XX:-UsePerfData",
                "-cp",
                "lib/*",
                "drover.Main",
            ],
            Language::Csharp => &["bin/module.dll"],
        };
        let words = [self.interpreter.as_str()].into_iter().chain(arguments.iter().copied()).map(Into::into);
        Spec {
            program: Program::Exec(words.collect(), Some(self.folder.clone())),
            account: limits.account.clone(),
            // Or .NET would open a socket for debuggers, and leave it behind when killed.
            variables: [
                ("DROVER_MODULE".into(), self.name.clone()),
                ("DOTNET_EnableDiagnostics".into(), "0".into()),
            ]
            .into_iter()
            // Or Java could not name a file outside ASCII.
            .chain((self.language == Language::Java).then(|| ("LC_ALL".into(), "C.UTF-8".into())))
            .chain(
                (cfg!(windows) && self.language == Language::Python)
                    .then(|| ("PYTHONUTF8".into(), "1".into())),
            )
            .collect(),
            marker: match part.cron_run() {
                Some(id) => ("DROVER_EXECUTION_ID".into(), id.into()),
                None => ("DROVER_PROCESS_ID".into(), uuid::Uuid::new_v4().to_string()),
            },
            input: None,
            sandbox: limits.sandbox.clone(),
        }
    }

    fn explain(&self, error: io::Error) -> io::Error {
        let why = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                format!("the {} runtime is missing here, or this user cannot run it", self.language)
            }
            io::ErrorKind::Unsupported => {
                "a scheduler that is not root needs a kernel with Landlock to run modules".into()
            }
            _ => return error,
        };
        io::Error::new(error.kind(), format!("{why} ({error})"))
    }

    fn start_script(&self, part: &Part, limits: &Limits) -> io::Result<Process> {
        let mut spec = self.spec(part, limits);
        match part {
            Part::Worker(instruct) => {
                spec.variables.extend(variables(instruct));
                let (for_windows, for_linux) =
                    (self.folder.join(WINDOWS_WORKER), self.folder.join(self.language.file_of(part.name())));
                if (cfg!(windows) || !for_linux.exists()) && for_windows.exists() {
                    spec.program = Program::PowerShell(for_windows);
                } else if cfg!(windows) && self.interpreter == self.language.interpreter() {
                    return Err(io::Error::other(format!(
                        "the module has no {WINDOWS_WORKER}, which a Windows host needs"
                    )));
                }
            }
            Part::Processor(Reinstruct { ins, ip, costtime, memo, exit_code, .. }) => {
                let figures = [("DROVER_EXIT_CODE", exit_code), ("DROVER_DURATION_MS", costtime)];
                spec.variables.extend(
                    ins.iter()
                        .flat_map(variables)
                        .chain([("DROVER_HOST".into(), ip.clone().unwrap_or_default())]),
                );
                spec.variables.extend(
                    figures.map(|(name, figure)| (name.into(), figure.unwrap_or_default().to_string())),
                );
                let mut input = tempfile::tempfile()?;
                input
                    .write_all(memo.as_deref().unwrap_or_default().as_bytes())
                    .and_then(|()| input.rewind())?;
                limits.account.give(&input)?;
                spec.input = Some(input);
            }
            Part::Tasker => {}
        }
        Process::start(spec).map_err(|error| self.explain(error))
    }
}

/// Never ends if the process hangs up, since its exit then says more.
async fn exchange(
    channel: &mut Channel,
    call: &[u8],
    sequence: i32,
) -> Result<Result<String, Failure>, String> {
    let reply = async {
        channel.calls().await?.write_all(call).await?;
        let length = channel.replies().await?.read_u32().await? as usize;
        let mut frame = vec![0; if length <= MAX_REPLY_BYTES { length } else { return Ok(None) }];
        channel.replies().await?.read_exact(&mut frame).await.map(|_| Some(frame))
    };
    let Ok(frame) = reply.await else { return std::future::pending().await };
    let frame = frame.ok_or(format!("its result is over {MAX_REPLY_BYTES} bytes"))?;
    if !message::header(&frame).is_ok_and(|header| header.sequence_number == sequence) {
        return Err("its reply is not to this call".into());
    }
    let read = || {
        message::field(&frame, FAILURE_FIELD)?
            .map_or_else(|| message::value(&frame, message::REPLY_FIELD).map(Ok), |failure| Ok(Err(failure)))
    };
    read().map_err(|error| format!("its reply is malformed: {error}"))
}

impl Pools {
    /// The result goes to `sink` as stdout, and whatever the module logs as stderr. An error means that it did not start.
    pub async fn call(
        &self,
        module: &Arc<Installed>,
        part: Part<'_>,
        limits: Limits,
        cancel: impl Future,
        sink: impl Fn(Output, &[u8]),
    ) -> io::Result<Called> {
        let untracked = |error: io::Error| Called {
            end: End::Exited(1),
            error: Some(format!("lost track of the module's process: {error}")),
        };
        if module.language == Language::Shell {
            let ending = module.start_script(&part, &limits)?.wait(limits.deadline, cancel, sink).await;
            return Ok(ending.map_or_else(untracked, |end| Called { end, error: None }));
        }
        let key = (
            module.folder.clone(),
            limits.account.name.clone(),
            part.instruct().and_then(|instruct| instruct.secrets.clone()),
        );
        let mut warm = match part.cron_run().is_none().then(|| self.take_idle(&key)).flatten() {
            Some(warm) => warm,
            None => {
                let (process, channel) = Process::start_with_channel(module.spec(&part, &limits))
                    .map_err(|error| module.explain(error))?;
                Warm { process, channel, calls: 0, idle_since: Instant::now(), _module: module.clone() }
            }
        };
        warm.calls = warm.calls.wrapping_add(1);
        let (call, log) = (part.frame(warm.calls), |_, bytes: &[u8]| sink(Output::Stderr, bytes));
        let broken = match warm
            .process
            .attend(exchange(&mut warm.channel, &call, warm.calls), limits.deadline, cancel, log)
            .await
        {
            Ok(Ok(Ok(answer))) => {
                if part.cron_run().is_some() {
                    warm.retire()
                } else {
                    self.keep(key, warm)
                }
                let (end, Failure { message, output, trace }) = match answer {
                    Ok(result) => (End::Exited(0), Failure { output: Some(result), ..Failure::default() }),
                    Err(failure) => (End::Exited(1), failure),
                };
                sink(Output::Stdout, output.unwrap_or_default().as_bytes());
                sink(Output::Stderr, trace.unwrap_or_default().as_bytes());
                return Ok(Called { end, error: message });
            }
            Ok(Ok(Err(why))) => Called { end: End::Exited(1), error: Some(why) },
            Ok(Err(end @ (End::TimedOut | End::Cancelled))) => Called { end, error: None },
            Ok(Err(End::Exited(code))) => Called {
                end: End::Exited(code.max(1)),
                error: Some(format!("the module's process exited with {code} in mid-call")),
            },
            Ok(Err(end)) => Called { end, error: None },
            Err(error) => untracked(error),
        };
        tokio::spawn(warm.process.end());
        Ok(broken)
    }

    /// For a Processor or a Tasker: all that it returns, or else what went wrong, with the end of its log.
    /// The outer error is a shortage on this machine, which may pass.
    pub async fn ask(
        &self,
        module: &Arc<Installed>,
        part: Part<'_>,
        sandbox: Option<Sandbox>,
    ) -> io::Result<Result<String, String>> {
        let account = sandbox.as_ref().map_or_else(Account::current, |sandbox| sandbox.account.clone());
        let streams = Mutex::new([Capture::new(MAX_REPLY_BYTES), Capture::new(KEPT_LOG_BYTES)]);
        let sink = |stream: Output, bytes: &[u8]| streams.lock()[stream as usize].push(bytes);
        let limits = Limits { account, sandbox, deadline: Instant::now() + ASK_TIME };
        let is_shortage = |error: &io::Error| {
            error.raw_os_error().is_some()
                || matches!(
                    error.kind(),
                    io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock | io::ErrorKind::StorageFull
                )
        };
        let called = match self.call(module, part, limits, std::future::pending::<()>(), sink).await {
            Err(error) if !is_shortage(&error) => return Ok(Err(error.to_string())),
            called => called?,
        };
        let [(answer, answer_bytes), (log, _)] = streams.into_inner().map(|mut capture| {
            let total = capture.total() as usize;
            let (head, tail) = capture.head_and_tail();
            (String::from_utf8_lossy_owned([head, tail].concat()), total)
        });
        let why = match (called.end, called.error) {
            (End::Exited(0), _) if answer_bytes <= MAX_REPLY_BYTES => return Ok(Ok(answer)),
            (End::Exited(0), _) => format!("its result is over {MAX_REPLY_BYTES} bytes"),
            (_, Some(error)) => error,
            (End::Exited(code), _) => format!("it exited with {code}"),
            (End::Signalled(signal), _) => format!("it was killed by signal {signal}"),
            (End::TimedOut | End::Cancelled, _) => format!("it took over {} s", ASK_TIME.as_secs()),
        };
        Ok(Err(format!("{why}\n{log}").trim_end().into()))
    }

    /// The one that was used last, so that the others grow idle.
    fn take_idle(&self, key: &Key) -> Option<Warm> {
        let mut pools = self.0.lock();
        let pool = pools.get_mut(key)?;
        std::iter::from_fn(|| pool.pop()).find_map(|mut warm| warm.process.is_ready_again().then_some(warm))
    }

    fn keep(&self, key: Key, warm: Warm) {
        let mut pools = self.0.lock();
        if !pools.contains_key(&key) {
            tokio::spawn(self.clone().shrink(key.clone()));
        }
        pools.entry(key).or_default().push(Warm { idle_since: Instant::now(), ..warm });
    }

    async fn shrink(self, key: Key) {
        let mut next = Instant::now() + IDLE_TIME;
        loop {
            sleep_until(next).await;
            let mut pools = self.0.lock();
            let pool = pools.get_mut(&key).expect("only this removes it");
            pool.extract_if(.., |warm| warm.idle_since.elapsed() >= IDLE_TIME).for_each(Warm::retire);
            match pool.first() {
                Some(oldest) => next = oldest.idle_since + IDLE_TIME,
                None => return drop(pools.remove(&key)),
            }
        }
    }
}
