//! `drover host config`.

use clap::Args;
use drover_model::Error;
use drover_model::host_config::{
    self, GetAppliedConfig, HostSettings, ListHostConfigs, LogLevel, SetHostConfig,
};

use super::{pair, unique};
use crate::client::Client;
use crate::{Outcome, print};

#[derive(Args)]
pub struct Config {
    /// A host's name, a label as KEY=VALUE, or '*'. Without one, every scope is listed
    scope: Option<String>,
    /// How many commands run at once
    #[arg(long, value_name = "N", requires = "scope")]
    max_running: Option<u32>,
    /// How much of each of stdout and stderr is kept
    #[arg(long, value_name = "BYTES", requires = "scope")]
    output_limit: Option<u32>,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", requires = "scope")]
    log_level: Option<LogLevel>,
    /// A variable for every command
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = pair, requires = "scope")]
    variables: Vec<(String, String)>,
    /// max-running, output-limit, log-level or a variable's name
    #[arg(long, value_name = "WHAT", requires = "scope")]
    unset: Vec<String>,
}

fn describe(settings: &HostSettings) -> String {
    let own = [
        ("max-running", print::joined(settings.max_running)),
        ("output-limit", print::joined(settings.output_limit_bytes)),
        ("log-level", print::joined(settings.log_level)),
    ];
    let own =
        own.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("{name}={value}"));
    print::joined(
        own.chain(settings.variables.iter().flatten().map(|(name, value)| format!("{name}={value}"))),
    )
}

impl Config {
    pub fn run(self, client: &Client) -> Outcome {
        let Self { scope, max_running, output_limit, log_level, variables, unset } = self;
        let scope = scope.as_deref().map(host_config::scope).transpose()?;
        let variables = Some(unique(variables)?).filter(|variables| !variables.is_empty());
        let change = HostSettings { max_running, output_limit_bytes: output_limit, log_level, variables };
        let only_shows = change == HostSettings::default() && unset.is_empty();
        if let Some(name) = scope.clone().filter(|scope| only_shows && scope != "*" && !scope.contains('=')) {
            return client.call_and_show(GetAppliedConfig { name }, |config| {
                let applied = if config.applied { "yes" } else { "not yet" };
                print::fields([
                    ("settings", describe(&config.settings)),
                    ("from", print::joined(&config.scopes)),
                    ("applied", applied.into()),
                ])
            });
        }
        let mut configs = client.all(|cursor, limit| ListHostConfigs { cursor, limit })?;
        configs.items.retain(|config| {
            scope.as_ref().map_or(config.settings != HostSettings::default(), |scope| config.scope == *scope)
        });
        let Some(scope) = scope.filter(|_| !only_shows) else {
            return client.show_table(&configs, ["scope", "version", "set", "by", "settings"], |config| {
                [
                    config.scope.clone(),
                    config.version.to_string(),
                    print::time(config.set_at),
                    config.set_by.clone(),
                    describe(&config.settings),
                ]
            });
        };
        let before = configs.items.pop().unwrap_or_default();
        let mut settings = before.settings;
        for what in unset {
            match what.as_str() {
                "max-running" => settings.max_running = None,
                "output-limit" => settings.output_limit_bytes = None,
                "log-level" => settings.log_level = None,
                name if settings
                    .variables
                    .as_mut()
                    .is_some_and(|variables| variables.remove(name).is_some()) => {}
                name => return Err(Error::invalid(format!("`{scope}` sets no variable `{name}`"))),
            }
        }
        settings.variables.take_if(|variables| variables.is_empty());
        let operation =
            SetHostConfig { scope, input: settings.overlaid(&change), version: Some(before.version) };
        client.call_and_show(operation, |config| {
            print::plain(&format!(
                "{}, version {}: {}",
                config.scope,
                config.version,
                describe(&config.settings)
            ))
        })
    }
}
