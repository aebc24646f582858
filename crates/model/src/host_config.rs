//! Settings for hosts: for all of them, for those with a label, or for one.

use std::collections::BTreeMap;

use crate::target::Candidate;
use crate::{Error, Page, Result, Timestamp, names};

pub const DEFAULT_OUTPUT_LIMIT_BYTES: u32 = 1 << 20;
/// Both streams of a result travel in one message.
pub const MAX_OUTPUT_LIMIT_BYTES: u32 = 3 << 20;
const MAX_VARIABLES: usize = 100;

words! {
    pub enum LogLevel {
        Info = "info",
        Error = "error",
        Warn = "warn",
        Debug = "debug",
        Trace = "trace",
    }
}

files! {
    /// What is left out comes from a wider scope, or else from the agent's own options.
    pub struct HostSettings {
        /// How many commands run at once.
        pub max_running: Option<u32>,
        /// How much of each of stdout and stderr is kept.
        pub output_limit_bytes: Option<u32>,
        pub log_level: Option<LogLevel>,
        /// Given to every command and module call.
        pub variables: Option<BTreeMap<String, String>>,
    }
}

outputs! {
    pub struct HostConfig {
        /// `*`, a label as `KEY=VALUE`, or a host's name.
        pub scope: String,
        /// Rises with each change.
        pub version: u32,
        pub settings: HostSettings,
        pub set_by: String,
        pub set_at: Timestamp,
    }

    /// All scopes together, on one host.
    pub struct AppliedConfig {
        pub settings: HostSettings,
        /// Those that apply, the widest first.
        pub scopes: Vec<String>,
        /// Whether the host is online and has said that it has these settings.
        pub applied: bool,
    }
}

/// The scope as it is stored.
pub fn scope(text: &str) -> Result<String> {
    match text.split_once('=') {
        Some((key, value)) => names::label(key, value).map(|()| text.into()),
        None if text == "*" => Ok(text.into()),
        None => names::host(text).map(|()| text.to_lowercase()),
    }
}

/// The scopes that can apply to a host, the widest first. Among labels, the later key wins.
pub fn scopes_of(host: Candidate) -> impl Iterator<Item = String> {
    let labels = host.labels.iter().map(|(key, value)| format!("{key}={value}"));
    ["*".into()].into_iter().chain(labels).chain([host.name.into()])
}

impl HostSettings {
    pub fn validate(&self) -> Result<()> {
        names::within("max_running", self.max_running, 1..=4096)?;
        names::within("output_limit_bytes", self.output_limit_bytes, 1024..=MAX_OUTPUT_LIMIT_BYTES)?;
        if self.variables.as_ref().is_some_and(|variables| variables.len() > MAX_VARIABLES) {
            return Err(Error::too_large(format!("one scope sets at most {MAX_VARIABLES} variables")));
        }
        self.variables
            .iter()
            .flatten()
            .try_for_each(|(name, value)| names::variable(name).and(names::text(name, Some(value))))
    }

    pub fn overlaid(mut self, narrower: &Self) -> Self {
        for (name, value) in narrower.variables.iter().flatten() {
            self.variables.get_or_insert_default().insert(name.clone(), value.clone());
        }
        Self {
            max_running: narrower.max_running.or(self.max_running),
            output_limit_bytes: narrower.output_limit_bytes.or(self.output_limit_bytes),
            log_level: narrower.log_level.or(self.log_level),
            variables: self.variables,
        }
    }
}

operations! {
    /// Lists the settings of every scope.
    ListHostConfigs "hostConfigs" Get "/host-configs" "host_config.list" { pub cursor: Option<String>, pub limit: Option<u32> } -> Page<HostConfig>;

    /// Replaces the settings of a scope. Hosts apply them at once.
    SetHostConfig "setHostConfig" Put "/host-configs/{scope}" "host_config.set" {
        pub scope: String,
        pub input: HostSettings,
        /// Change nothing unless the scope is still at this version; 0 if it has none.
        pub version: Option<u32>,
    } -> HostConfig;

    /// Shows the settings that one host has from all scopes.
    GetAppliedConfig "appliedConfig" Get "/hosts/{name}/config" "host_config.read" { pub name: String } -> AppliedConfig;
}
