//! What a program does before all else: try the build that is proposed, and hand over to the current one.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use crate::builds::{Builds, State};
use crate::trial;

fn with_own_arguments(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1));
    command
}

/// Each save is one rename, and `current` changes only in the last. So a power cut leaves the old build or
/// the proven new one, and never leads to a second trial.
fn try_candidate(builds: &Builds, state: &mut State) -> anyhow::Result<()> {
    let Some(candidate) = state.candidate.take() else { return Ok(()) };
    let (build, failed) = (&candidate.build, |why: &str| Some((candidate.attempt.clone(), why.into())));
    state.failure = failed("its trial was cut short");
    builds.save(state)?;
    tracing::info!("trying version {}", build.version);
    let before = state.current.clone();
    let verdict = match builds.is_whole(&build.digest) {
        true => trial::run(with_own_arguments(&builds.path(&build.digest)), &candidate),
        false => Err(anyhow::anyhow!("its file does not match its checksum")),
    };
    match verdict {
        Ok(()) => (state.current, state.failure) = (Some(build.clone()), None),
        Err(why) => {
            tracing::error!("version {} is rolled back: {why:#}", build.version);
            state.failure = failed(&format!("{why:#}"));
        }
    }
    builds.save(state).inspect_err(|_| state.current.clone_from(&before))?;
    builds.keep_only([&state.current, &before]);
    Ok(())
}

/// The build that should run, unless that is this one.
fn choose(builds: &Builds, version: &str, may_try: bool) -> Option<PathBuf> {
    let (mut state, own) = (builds.state(), std::env::current_exe().ok()?);
    // A second start on a folder that is in use must change nothing in it.
    let may_try = may_try && (state.current.is_none() && state.candidate.is_none() || builds.is_unused());
    if !own.starts_with(builds.folder()) {
        // Whoever installs another version by hand, or by a package, means that one to run.
        let is_replaced =
            state.installed.replace((version.into(), own.clone())).is_some_and(|(known, _)| known != version);
        if is_replaced && may_try {
            tracing::info!("version {version} has been installed, and takes the place of any update");
            (state.current, state.candidate) = (None, None);
            let _ = builds.save(&state);
        } else if is_replaced {
            return None;
        }
    }
    if may_try && let Err(error) = try_candidate(builds, &mut state) {
        tracing::error!("the update is given up: {error:#}");
    }
    let current = state.current.filter(|current| builds.path(&current.digest) != own)?;
    if !builds.is_whole(&current.digest) {
        tracing::error!("version {} is damaged, so version {version} runs", current.version);
        return None;
    }
    Some(builds.path(&current.digest))
}

/// `None` if this program is to go on. `may_try` is false for a tool that only shares the data folder.
#[cfg(unix)]
pub fn launch(builds: &Builds, version: &str, may_try: bool) -> Option<ExitCode> {
    use std::os::unix::process::CommandExt;

    // After `restart` it would be `exe`.
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(builds.name).ok()?);
    if let Some(build) = (!trial::has_parent()).then(|| choose(builds, version, may_try)).flatten() {
        let error = with_own_arguments(&build).exec();
        tracing::error!("cannot start {}, so version {version} runs: {error}", build.display());
    }
    // Those of the build before, such as its keeper. Nothing else would wait for them.
    let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    for child in children.split(' ').filter_map(|pid| pid.parse().ok()).map(nix::unistd::Pid::from_raw) {
        std::thread::spawn(move || nix::sys::wait::waitpid(child, None));
    }
    None
}

/// Starts this build afresh, under the same process id, so that systemd sees no change. The caller is
/// in the folder that it started in, since arguments may be relative to that.
#[cfg(unix)]
pub fn restart() -> ExitCode {
    use std::os::unix::process::CommandExt;

    // This path leads to our own binary even after an upgrade has replaced its file.
    let error = with_own_arguments("/proc/self/exe".as_ref())
        .arg0(std::env::args_os().next().unwrap_or_default())
        .exec();
    tracing::error!("cannot restart: {error}");
    ExitCode::FAILURE
}

#[cfg(windows)]
pub use self::supervision::{dismiss, is_dismissed, launch, restart};

/// Windows cannot turn a process into another, so the first stays and runs the current build as its child.
#[cfg(windows)]
mod supervision {
    use std::process::{ChildStdin, Stdio};
    use std::sync::Mutex;

    use super::*;

    const RESTART: u8 = 75;
    /// Whether to stop, and the input of the child, which stops when that closes.
    static CHILD: Mutex<(bool, Option<ChildStdin>)> = Mutex::new((false, None));

    /// `None` if this program is to go on.
    pub fn launch(builds: &Builds, version: &str, may_try: bool) -> Option<ExitCode> {
        let run = || loop {
            let start = |program: &Path| {
                with_own_arguments(program).env(trial::SUPERVISED_VARIABLE, "1").stdin(Stdio::piped()).spawn()
            };
            let current = choose(builds, version, may_try).and_then(|build| {
                start(&build)
                    .inspect_err(|error| {
                        tracing::error!(
                            "cannot start {}, so version {version} runs: {error}",
                            build.display()
                        )
                    })
                    .ok()
            });
            let mut child = current.map_or_else(|| start(&std::env::current_exe()?), Ok)?;
            {
                let (is_dismissed, input) = &mut *CHILD.lock().expect("no holder panics");
                *input = child.stdin.take().filter(|_| !*is_dismissed);
            }
            match child.wait()?.code().and_then(|code| u8::try_from(code).ok()) {
                Some(RESTART) => {}
                code => return std::io::Result::Ok(code.map_or(ExitCode::FAILURE, ExitCode::from)),
            }
        };
        (!trial::has_parent()).then(|| {
            run()
                .inspect_err(|error| tracing::error!("cannot start {}: {error}", builds.name))
                .unwrap_or(ExitCode::FAILURE)
        })
    }

    pub fn is_dismissed() -> bool {
        CHILD.lock().expect("no holder panics").0
    }

    /// Has `launch` stop its child and return.
    pub fn dismiss() {
        *CHILD.lock().expect("no holder panics") = (true, None);
    }

    pub fn restart() -> ExitCode {
        RESTART.into()
    }
}
