//! Runs one process within limits: its user, its time, how much of its output is kept, and the end
//! of its whole tree. Knows nothing of the network.

mod account;
mod capture;
mod process;
mod script;
mod tree;

pub use account::Account;
pub use capture::Capture;
pub use process::{End, Output, Process, Program, Spec, outlast};
