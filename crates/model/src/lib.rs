//! The types of Drover's API and its pure rules: targets, batches, queue graphs, cron rules and permissions.
//! Builds for wasm, so the scheduler, the CLI and the dashboard share it.
//! Knows nothing of I/O, the clock, HTTP servers, SQL or Thrift.

#[macro_use]
mod macros;

pub mod access;
pub mod audit;
pub mod batch;
pub mod crons;
pub mod crontab;
pub mod duration;
mod error;
pub mod files;
pub mod graph;
pub mod host_config;
pub mod hosts;
pub mod jobs;
pub mod modules;
pub mod names;
mod operation;
pub mod overview;
pub mod params;
pub mod queue_file;
pub mod queues;
pub mod releases;
pub mod rights;
mod rule_words;
pub mod schedule;
pub mod secrets;
pub mod system;
pub mod target;
mod time;
pub mod timetable;

pub use error::{Error, ErrorKind, Problem, Result};
pub use operation::{API_ROOT, HttpRequest, Method, Operation, Page, Route, http_request, page_size};
pub use time::Timestamp;
