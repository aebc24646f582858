//! The types of Drover's API and its pure rules: targets, batches and permissions.
//! Builds for wasm, so the scheduler, the CLI and the dashboard share it.
//! Knows nothing of I/O, the clock, HTTP servers, SQL or Thrift.

#[macro_use]
mod macros;

pub mod access;
pub mod audit;
pub mod batch;
mod error;
pub mod hosts;
pub mod jobs;
pub mod names;
mod operation;
pub mod rights;
pub mod system;
pub mod target;
mod time;

pub use error::{Error, ErrorKind, Problem, Result};
pub use operation::{API_ROOT, HttpRequest, Method, Operation, Page, Route, http_request, page_size};
pub use time::Timestamp;
