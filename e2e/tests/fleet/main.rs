//! Tests on real processes. One binary, since linking is the main cost of each.

mod access;
mod approvals;
mod audit;
mod backup;
mod batches;
mod chaos;
mod cli;
mod cluster;
mod cluster_faults;
mod cluster_outages;
mod commands;
mod contract;
mod cron_agents;
mod cron_import;
mod crons;
mod files;
mod host_settings;
mod hosts;
mod install;
mod integrations;
mod limits;
mod module_faults;
mod modules;
mod outages;
mod outside_clients;
mod overview;
mod parsers;
mod queue_access;
mod queues;
mod registry;
mod scheduler_updates;
mod secrets;
mod sessions;
mod strangers;
mod updates;

use serde_json::Value;

const NONE: Value = Value::Null;

/// Waits in a command until the test makes this file in the fleet's folder.
fn gate(name: &str) -> String {
    format!("while [ ! -e @/{name} ] && [ -d @ ]; do sleep 0.05; done")
}

fn open(fleet: &drover_e2e::Fleet, name: &str) {
    std::fs::write(fleet.path(name), "").unwrap();
}

/// One field of each item, joined by spaces.
fn column(items: &[Value], field: &str) -> String {
    items.iter().map(|item| item[field].as_str().unwrap_or("-")).collect::<Vec<_>>().join(" ")
}

fn id(item: &Value) -> &str {
    item["id"].as_str().unwrap()
}

fn sleep_s(seconds: f64) {
    std::thread::sleep(std::time::Duration::from_secs_f64(seconds));
}

fn operator(hosts: &str) -> [Value; 1] {
    [serde_json::json!({"role": "operator", "hosts": hosts, "run_as": ["*"]})]
}

/// Makes a test of each database from a function that takes whether to use PostgreSQL.
macro_rules! on_both {
    ($($name:ident),*) => {$(
        mod $name {
            #[test]
            fn sqlite() {
                super::$name(false);
            }

            #[test]
            fn postgres() {
                super::$name(true);
            }
        }
    )*};
}
use on_both;
