//! Framed Thrift calls, both ways and many at once, over TLS or any other stream.
//! Knows nothing of what the calls mean.

mod backoff;
mod connection;
mod join_token;
pub mod tls;
mod trunk;

pub use backoff::Backoff;
pub use connection::{Call, Calls, Link, LinkError, Options};
pub use join_token::JoinToken;
pub use trunk::{Arrival, Arrivals, Trunk};
