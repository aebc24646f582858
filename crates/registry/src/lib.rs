//! Drover's tree in ZooKeeper, for scheduler and agent alike. It is a directory, and nothing in it is trusted.
//! Knows nothing of jobs.

mod agent;
mod scheduler;
mod session;

pub use scheduler::{HostNodes, Published};
use serde::{Deserialize, Serialize};
pub use session::{Access, Session, Tls, Watch, split_chroot};
pub use zookeeper_client::Error;

pub type Result<T> = std::result::Result<T, Error>;

const SCHEDULERS: &str = "/schedulers";
const ELECTION: &str = "/election";
const AGENTS: &str = "/agents";
const MODULES: &str = "/modules";
const ONLINE: &str = "online";
const CONFIG: &str = "config";

/// What is in `/drover/schedulers/ID`.
#[derive(Serialize, Deserialize)]
pub struct SchedulerNode {
    /// For agents to dial.
    pub address: String,
    pub url: String,
    pub version: String,
    pub runtimes: Vec<String>,
}

/// What is in `/drover/agents/NAME/config`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ConfigNode {
    pub version: i64,
    pub settings: serde_json::Value,
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data")
}
