//! The client commands, and the forms of argument that they share.

pub mod access;
pub mod audit;
pub mod backup;
pub mod crons;
pub mod crontabs;
pub mod files;
pub mod host_config;
pub mod hosts;
pub mod jobs;
pub mod modules;
pub mod queues;
pub mod releases;
pub mod rollouts;
pub mod run;
pub mod secrets;
pub mod system;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use drover_model::duration::parse as seconds;
use drover_model::{Error, Result};

/// A file's bytes; `-` is standard input.
fn read_input(path: &Path) -> Result<Vec<u8>> {
    if path != Path::new("-") {
        return crate::client::read_file(path);
    }
    let mut bytes = Vec::new();
    std::io::stdin()
        .read_to_end(&mut bytes)
        .map_err(|error| Error::invalid(format!("cannot read standard input: {error}")))?;
    Ok(bytes)
}

/// Without the byte order mark that Windows editors add.
pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_input(path)?).map_err(|error| {
        Error::invalid(format!("{} is not UTF-8 text ({error}); save it as UTF-8", path.display()))
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The `shell` module's parameter for a script. With no `#!` line, its file's ending may name the shell.
fn script_param(path: &Path, shell: Option<&str>) -> Result<(String, String)> {
    let (text, ending) = (read_text(path)?, path.extension().map(|ending| ending.to_ascii_lowercase()));
    let by_ending = match ending.as_ref().and_then(|ending| ending.to_str()) {
        _ if text.starts_with("#!") => None,
        Some("ps1") => Some("powershell"),
        Some("cmd" | "bat") => Some("cmd"),
        _ => None,
    };
    Ok(("script".into(), shell.or(by_ending).map(|shell| format!("#!{shell}\n")).unwrap_or_default() + &text))
}

/// There is always a key, so a request that breaks off can be repeated without running twice.
fn key_or_fresh(idempotency_key: Option<String>) -> Option<String> {
    idempotency_key.or_else(|| Some(uuid::Uuid::now_v7().to_string()))
}

fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or_else(|| "expected KEY=VALUE".into())
}

fn unique<V>(pairs: impl IntoIterator<Item = (String, V)>) -> Result<BTreeMap<String, V>> {
    let mut map = BTreeMap::new();
    for (key, value) in pairs {
        if map.insert(key.clone(), value).is_some() {
            return Err(Error::invalid(format!("`{key}` is given twice")));
        }
    }
    Ok(map)
}

/// A list that was given with commas. An empty argument is an empty list.
fn set(items: Option<Vec<String>>) -> Option<BTreeSet<String>> {
    items.map(|items| {
        items.iter().map(|item| item.trim()).filter(|item| !item.is_empty()).map(Into::into).collect()
    })
}
