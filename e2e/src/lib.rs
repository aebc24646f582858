//! Starts real schedulers, agents and databases for the tests and benchmarks, and drives them as a user would.
//! Knows nothing of Drover's internals. Anything unexpected is a panic.

mod agent;
mod api;
mod cable;
mod cluster;
mod fleet;
mod postgres;
mod process;
mod releases;
mod scheduler;
mod zookeeper;

pub use agent::Agent;
pub use api::{Api, Reply};
pub use cable::{Cable, Flow};
pub use fleet::{Cli, Fleet, Setup};
pub use postgres::Postgres;
pub use process::{
    Process, binary, eventually, free_port, is_alive, proc_field, signal, tool, try_proc_field,
};
pub use releases::NEXT;
pub use scheduler::Scheduler;
pub use zookeeper::ZooKeeper;
