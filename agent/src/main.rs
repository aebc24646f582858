//! `drover-agent`: dials the scheduler and runs its work on this host.
//! Knows nothing of the database or HTTP, and never listens on a port.

mod crontabs;
mod dial;
mod facts;
mod file_helper;
mod identity;
mod keeper;
mod registration;
mod rehearsal;
mod relay;
mod schedulers;
#[cfg(windows)]
mod service;
mod session;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use drover_model::releases::Component;
use drover_startup::{Common, files};
use drover_update::Builds;

const VERSION: &str = drover_update::own_version!();
const REBOOT_COMMAND: &str = if cfg!(windows) { "shutdown /r /t 0" } else { "shutdown -r now" };

fn default_crontab_root() -> OsString {
    if cfg!(windows) { std::env::var_os("SystemRoot").unwrap_or(r"C:\Windows".into()) } else { "/".into() }
}

fn default_allowed_modules() -> OsString {
    if cfg!(windows) {
        files::default_folder("allowed-modules").into()
    } else {
        "/etc/drover/allowed-modules".into()
    }
}

/// Runs a Drover scheduler's work on this host.
#[derive(Parser)]
#[command(name = "drover-agent", version = VERSION)]
struct Options {
    /// Where the host's key and journal are kept [default: /var/lib/drover-agent for root, else ~/.local/share/drover-agent; on Windows, %ProgramFiles%\Drover\drover-agent]
    #[arg(long, env = "DROVER_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// A token from `drover join-token`, needed only for the first start
    #[arg(long, env = "DROVER_JOIN", value_name = "TOKEN", hide_env_values = true)]
    join: Option<String>,
    /// Enrol, and exit
    #[arg(long)]
    enrol: bool,
    /// Enrol, and then run as a service that starts with Windows. The service gets only --data and --config
    #[cfg(windows)]
    #[arg(long)]
    install_service: bool,
    /// Given by Windows to the service.
    #[cfg(windows)]
    #[arg(long, hide = true)]
    service: bool,
    /// The name to enrol under [default: this machine's host name]
    #[arg(long, env = "DROVER_NAME")]
    name: Option<String>,
    /// Dial only these addresses, instead of those in the join token and those that a cluster makes known
    #[arg(long, env = "DROVER_SCHEDULER", value_name = "HOST:PORT,…", value_delimiter = ',', value_parser = |text: &str| Ok::<_, String>(text.trim().to_owned()))]
    scheduler: Vec<String>,
    /// An HTTP CONNECT proxy: http://[USER:PASSWORD@]HOST:PORT
    #[arg(long, env = "DROVER_PROXY", value_name = "URL", hide_env_values = true)]
    proxy: Option<dial::Proxy>,
    /// How many commands run at once; the rest wait their turn
    #[arg(long, env = "DROVER_MAX_RUNNING", value_name = "N", default_value = "32")]
    max_running: NonZeroUsize,
    /// What the `reboot` module runs
    #[arg(long, env = "DROVER_REBOOT_COMMAND", value_name = "COMMAND", default_value = REBOOT_COMMAND)]
    reboot_command: String,
    /// A file whose text changes with each boot [default: the system's own id]
    #[arg(long, env = "DROVER_BOOT_ID_FILE", value_name = "FILE", value_parser = absolute)]
    boot_id_file: Option<PathBuf>,
    /// Where this host's /etc and /var/spool are, for reading its crontabs; on Windows, where System32 is
    #[arg(long, env = "DROVER_CRONTAB_ROOT", value_name = "DIR", default_value = default_crontab_root(), value_parser = absolute)]
    crontab_root: PathBuf,
    /// If this file exists, the host runs only the modules that it names, one on a line
    #[arg(long, env = "DROVER_ALLOWED_MODULES", value_name = "FILE", default_value = default_allowed_modules(), value_parser = absolute)]
    allowed_modules: PathBuf,
    /// Read or write one file for `get` or `put`. The keeper starts this as the job's user.
    #[arg(long, hide = true)]
    file_helper: Option<String>,
    /// Be the keeper. The agent starts one itself.
    #[arg(long, hide = true)]
    keeper: bool,
    #[command(flatten)]
    common: Common,
}

fn absolute(path: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(path)
}

fn data_folder(given: Option<PathBuf>) -> PathBuf {
    given.unwrap_or_else(|| files::default_folder("drover-agent"))
}

/// For options that this build does not know.
fn hand_over(data: Option<PathBuf>) -> Option<ExitCode> {
    let folder = files::make_folder(&Some(data_folder(data)).filter(|folder| folder.exists())?).ok()?;
    let builds = Builds::new(&folder, Component::Agent);
    #[cfg(windows)]
    if std::env::args_os().any(|word| word == "--service") && !drover_update::has_parent() {
        return service::run(&folder, builds).map(|()| ExitCode::SUCCESS).ok();
    }
    drover_update::launch(&builds, VERSION, false)
}

fn main() -> ExitCode {
    let options: Options = match drover_startup::parse(hand_over) {
        Ok(options) => options,
        Err(code) => return code,
    };
    if let Some(module) = &options.file_helper {
        return file_helper::run(module);
    }
    drover_startup::init_logs(options.common.log);
    start(options).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::from(2)
    })
}

fn start(options: Options) -> anyhow::Result<ExitCode> {
    let folder = files::make_folder(&data_folder(options.data.clone()))?;
    let builds = Builds::new(&folder, Component::Agent);
    #[cfg(windows)]
    if options.install_service {
        let config = options.common.config.as_deref().map(std::path::absolute).transpose()?;
        let _enrolled = run(Options { enrol: true, ..options }, &folder)?;
        return service::install(&folder, config.as_deref()).map(|()| ExitCode::SUCCESS);
    } else if options.service && !drover_update::has_parent() {
        return service::run(&folder, builds).map(|()| ExitCode::SUCCESS);
    }
    if !options.keeper
        && !options.enrol
        && let Some(code) = drover_update::launch(&builds, VERSION, true)
    {
        return Ok(code);
    }
    run(options, &folder)
}

fn run(options: Options, folder: &Path) -> anyhow::Result<ExitCode> {
    // Open, so that it can be entered again even if it has been deleted.
    #[cfg(unix)]
    let started_in = std::fs::File::open(".");
    // Every path is relative from here on.
    std::env::set_current_dir(folder).with_context(|| format!("cannot enter {}", folder.display()))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if options.keeper {
        runtime
            .block_on(keeper::serve(facts::place(folder), facts::boot_id(options.boot_id_file.as_deref())))?;
        runtime.shutdown_background();
        return Ok(ExitCode::SUCCESS);
    }
    let lock = files::try_lock("agent.lock".as_ref())?;
    let _lock = lock.with_context(|| format!("another agent is running on {}", folder.display()))?;
    drover_link::tls::install_provider();
    let mut registration = None;
    let is_to_restart = runtime.block_on(async {
        tokio::select! {
            outcome = session::stay_connected(&options, folder, &mut registration) => outcome.map(|()| !options.enrol),
            stop = drover_update::stop_signal() => {
                tracing::info!("stopping; the keeper sees running commands to their end");
                Ok(stop.map(|()| false)?)
            }
        }
    });
    if let Some(registration) = registration {
        runtime.block_on(registration.end());
    }
    // A name lookup may be under way, and cannot be interrupted.
    runtime.shutdown_background();
    #[cfg(unix)]
    let _ = started_in.map(nix::unistd::fchdir);
    Ok(if is_to_restart? { drover_update::restart() } else { ExitCode::SUCCESS })
}
