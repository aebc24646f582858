//! The scheduler. `api` is thin, `service` holds the use cases, `engine` dispatches work, and `fleet`
//! keeps the agents' connections. Knows no SQL.

mod api;
mod app;
mod audit;
mod backup;
mod caller;
mod certificates;
mod cluster;
mod code_page;
mod crons;
mod definitions;
mod directory;
mod engine;
mod events;
mod files;
mod fleet;
mod housekeeping;
mod installer;
mod keys;
mod metrics;
mod options;
mod outbound;
mod plan;
mod restore;
mod scheduled_tasks;
mod service;
mod startup;
mod stock;
mod storage;
mod strangers;
mod updates;
mod uploads;
mod webhooks;
mod workshop;

pub use api::{Asset, graphql_schema, openapi};
pub use audit::verify_export;
pub use backup::backup;
pub use code_page::decode;
pub use drover_link::tls::install_provider as install_tls_provider;
pub use options::{Options, Storage};
pub use restore::{Restored, restore};
pub use startup::{Ending, Program, Scheduler, recover};
pub use storage::migrate;

fn now() -> drover_model::Timestamp {
    drover_model::Timestamp(drover_startup::wall_ms())
}

/// Ids rise with time, so they also order lists.
fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

/// Every id that was made before this time is below the one returned.
fn ids_below(time: drover_model::Timestamp) -> String {
    uuid::Builder::from_unix_timestamp_millis(time.0.max(0) as u64, &[0; 10]).into_uuid().to_string()
}

async fn never_fails(task: impl Future) -> anyhow::Result<()> {
    task.await;
    Ok(())
}
