//! `drover-agent`: dials the scheduler and runs its work on this host.
//! Knows nothing of the database or HTTP, and never listens on a port.

mod backoff;
mod crontabs;
mod dial;
mod facts;
mod file_helper;
mod identity;
mod keeper;
mod registration;
mod relay;
mod schedulers;
mod session;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use drover_startup::{Common, files};

/// Runs a Drover scheduler's work on this host.
#[derive(Parser)]
#[command(name = "drover-agent", version)]
struct Options {
    /// Where the host's key and journal are kept [default: /var/lib/drover-agent for root, else ~/.local/share/drover-agent]
    #[arg(long, env = "DROVER_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// A token from `drover join-token`, needed only for the first start
    #[arg(long, env = "DROVER_JOIN", value_name = "TOKEN", hide_env_values = true)]
    join: Option<String>,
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
    #[arg(long, env = "DROVER_REBOOT_COMMAND", value_name = "COMMAND", default_value = "shutdown -r now")]
    reboot_command: String,
    /// A file whose text changes with each boot
    #[arg(long, env = "DROVER_BOOT_ID_FILE", value_name = "FILE", default_value = "/proc/sys/kernel/random/boot_id", value_parser = absolute)]
    boot_id_file: PathBuf,
    /// Where this host's /etc and /var/spool are, for reading its crontabs
    #[arg(long, env = "DROVER_CRONTAB_ROOT", value_name = "DIR", default_value = "/", value_parser = absolute)]
    crontab_root: PathBuf,
    /// If this file exists, the host runs only the modules that it names, one on a line
    #[arg(long, env = "DROVER_ALLOWED_MODULES", value_name = "FILE", default_value = "/etc/drover/allowed-modules", value_parser = absolute)]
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

fn main() -> ExitCode {
    let options: Options = drover_startup::parse();
    if let Some(module) = &options.file_helper {
        return file_helper::run(module);
    }
    drover_startup::init_logs(options.common.log);
    match run(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(options: Options) -> anyhow::Result<()> {
    let folder =
        files::make_folder(&options.data.clone().unwrap_or_else(|| files::default_folder("drover-agent")))?;
    // Every path is relative from here on, which also keeps the keeper's socket within the length limit.
    std::env::set_current_dir(&folder).with_context(|| format!("cannot enter {}", folder.display()))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if options.keeper {
        return runtime.block_on(keeper::serve(facts::place(&folder), facts::read(&options.boot_id_file)));
    }
    let lock = files::try_lock("agent.lock".as_ref())?;
    let _lock = lock.with_context(|| format!("another agent is running on {}", folder.display()))?;
    drover_link::tls::install_provider();
    let mut registration = None;
    let outcome = runtime.block_on(async {
        tokio::select! {
            outcome = session::stay_connected(&options, &folder, &mut registration) => outcome,
            stop = drover_startup::stop_signal() => {
                tracing::info!("stopping; the keeper sees running commands to their end");
                Ok(stop?)
            }
        }
    });
    if let Some(registration) = registration {
        runtime.block_on(registration.end());
    }
    // A name lookup may be under way, and cannot be interrupted.
    runtime.shutdown_background();
    outcome
}
