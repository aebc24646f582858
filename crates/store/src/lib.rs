//! All of Drover's SQL, for SQLite and PostgreSQL alike, and the shapes of what is stored.
//! Knows nothing of HTTP or policy.

pub mod audit;
pub mod clearance;
pub mod cluster;
mod copy;
pub mod crons;
mod database;
pub mod deliveries;
pub mod directory;
pub mod documents;
pub mod executions;
pub mod files;
pub mod hosts;
pub mod jobs;
mod leader;
pub mod queues;
pub mod records;
pub mod releases;
mod sql;
pub mod tallies;
#[cfg(test)]
mod tests;

pub use database::{Location, Reader, Store, Transaction};
pub use leader::Leadership;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Database(sqlx::Error),
    #[error("cannot bring the database up to date: {0}")]
    Migration(sqlx::migrate::MigrateError),
    #[error("a stored record cannot be read: {0}")]
    Record(String),
    #[error("a newer version of Drover has used this database; run that version")]
    TooNew,
    #[error("another scheduler has taken over this database")]
    Deposed,
    #[error("{0}")]
    InUse(&'static str),
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        if leader::is_fenced(&error) { Self::Deposed } else { Self::Database(error) }
    }
}

impl From<StoreError> for drover_model::Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Record(_) => Self::internal(error.to_string()),
            _ => Self::unavailable(format!("the database failed: {error}")),
        }
    }
}
