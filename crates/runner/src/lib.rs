//! Runs one process or module call within limits: its user, its time, how much of its output is kept,
//! and the end of its whole tree. Knows nothing of the network.

mod account;
mod capture;
mod channel;
mod mask;
mod modules;
mod process;
mod sandbox;
mod script;
mod tree;

pub use account::Account;
pub use capture::Capture;
pub use channel::{CALLS_VARIABLE, Channel, REPLIES_VARIABLE};
pub use mask::Mask;
pub use modules::{Called, Installed, Limits, Part, Pools, is_installed, runtimes, variables};
pub use process::{End, Output, Process, Program, Spec, outlast};
pub use sandbox::Sandbox;
