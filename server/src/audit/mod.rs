//! The audit log: making entries, chaining them, finding them and proving them.

mod anonymous;
mod chain;
mod entry;
pub mod export;
pub mod search;
mod verify;
mod work;

pub use chain::{AuditLog, chain_for_ever};
pub use entry::{Entry, remove_secrets};
pub use verify::{public_key_pem, verify_database, verify_export};
pub use work::{describe_end, describe_job, describe_queue};
