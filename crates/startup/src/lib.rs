//! What each Drover program does first: read its options, set up logs, claim its data folder.
//! Knows nothing of jobs or the network.

pub mod files;
mod options;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
pub mod os;
mod reserve;

use std::sync::OnceLock;

pub use options::{Common, parse};
pub use reserve::Reserve;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

/// With the level that the program was started with.
static LOG_FILTER: OnceLock<(reload::Handle<Targets, Registry>, LevelFilter)> = OnceLock::new();

fn targets(level: LevelFilter) -> Targets {
    Targets::new().with_target("drover", level).with_default(LevelFilter::ERROR)
}

/// `None`, or a word that is no level, goes back to the program's own.
pub fn set_log_level(level: Option<&str>) {
    if let Some((handle, own)) = LOG_FILTER.get() {
        let _ = handle.reload(targets(level.and_then(|level| level.parse().ok()).unwrap_or(*own)));
    }
}

/// Logs Drover's own lines at `level` to standard error, and only the errors of its libraries.
pub fn init_logs(level: LevelFilter) {
    let (filter, handle) = reload::Layer::new(targets(level));
    let _ = LOG_FILTER.set((handle, level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        // Reporting a failed write, to a full disk or a closed pipe, would panic.
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
}

pub fn wall_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}
