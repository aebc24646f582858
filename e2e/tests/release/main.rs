//! Tests of what `cargo xtask release-check` has built.

mod installed;
mod packages;
mod powershell;
mod windows;
mod wine;

use std::path::PathBuf;

use serde_json::Value;

const NONE: Value = Value::Null;

fn built(name: &str) -> PathBuf {
    drover_e2e::tool("RELEASE_CHECK").join(name)
}
