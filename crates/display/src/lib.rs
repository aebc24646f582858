//! The dashboard's pure parts, kept apart so that they are tested without a browser.
//! Knows nothing of the DOM, I/O or the clock.

pub mod layout;
pub mod log;
pub mod snippets;
pub mod yaml;
