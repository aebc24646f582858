//! How the agent and the scheduler change to another build, the same way for both. The installed program is
//! never replaced: it starts the build that its data folder names, and a build is named there only once it
//! has run and said that it works. Knows nothing of the network, or of who wants an update.

mod builds;
pub mod checksum;
mod launch;
pub mod signing;
mod trial;

pub use builds::{Build, Builds, Candidate};
#[cfg(windows)]
pub use launch::dismiss;
pub use launch::launch;
pub use launch::restart;
pub use trial::{has_parent, is_on_trial, report_ready, stop_signal};

/// As releases name it, such as `linux-x86_64`.
pub fn own_platform() -> String {
    format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH)
}

/// The version of the program that this is written in: `DROVER_VERSION` at its build, or else the package's.
#[macro_export]
macro_rules! own_version {
    () => {
        match option_env!("DROVER_VERSION") {
            Some(version) => version,
            None => env!("CARGO_PKG_VERSION"),
        }
    };
}
