//! Runs one process or module call within limits: its user, its time, how much of its output is kept,
//! and the end of its whole tree. Knows nothing of the network.

mod capture;
mod mask;
mod modules;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
pub mod os;
mod process;
mod script;

pub use capture::Capture;
pub use mask::Mask;
pub use modules::{Called, Installed, Limits, Part, Pools, is_installed, runtimes, variables};
pub use os::{Account, Channel, Sandbox, outlast};
pub use process::{CALLS_VARIABLE, End, Output, Process, Program, REPLIES_VARIABLE, Spec};
