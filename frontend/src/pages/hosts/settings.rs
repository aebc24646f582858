//! Settings for all hosts, for those with a label, or for one.

use std::collections::BTreeMap;

use drover_model::host_config::{
    GetAppliedConfig, HostConfig, HostSettings, ListHostConfigs, LogLevel, SetHostConfig,
};

use crate::pages::prelude::*;

fn shown(settings: &HostSettings) -> View {
    let HostSettings { max_running, output_limit_bytes, log_level, variables } = settings;
    let texts = [
        max_running.map(|most| format!("{most} at once")),
        output_limit_bytes.map(|bytes| format!("{bytes} bytes of output")),
        log_level.map(|level| format!("log {level}")),
    ];
    let texts: Vec<String> =
        texts.into_iter().flatten().chain(pair_texts(variables.iter().flatten())).collect();
    if texts.is_empty() { quiet("The agent's own") } else { tags(texts) }
}

/// A scope that has no settings yet is at version 0.
fn edit(label: &str, before: HostConfig) -> Button {
    let dialog = move || {
        let (HostConfig { scope, version, settings, .. }, is_fixed) =
            (before.clone(), !before.scope.is_empty());
        let (shown, kept): (BTreeMap<_, _>, BTreeMap<_, _>) =
            (settings.variables.clone().into_iter().flatten())
                .partition(|(_, value)| value.trim() == value && !value.contains(['\n', '\r']));
        let hint = match kept.is_empty() {
            true => String::new(),
            false => format!(" These do not fit on a line, and stay as they are: {}.", joined(kept.keys())),
        };
        let fields = [
            (!is_fixed).then(|| {
                Field::line("scope", "Scope")
                    .example("env=prod")
                    .hint("* for all hosts, a label, or a host's name.")
            }),
            Some(Field::line("running", "Commands at once").value(joined(settings.max_running))),
            Some(Field::line("output", "Bytes of output kept").value(joined(settings.output_limit_bytes))),
            Some(
                Field::choice("log", "Log level", Some("inherited"), LogLevel::ALL)
                    .value(joined(settings.log_level)),
            ),
            Some(
                Field::area("variables", "Variables")
                    .value(pair_texts(&shown).join("\n"))
                    .hint(&format!("KEY=VALUE on each line, given to every command.{hint}")),
            ),
        ];
        let title = if is_fixed { format!("Settings of {scope}") } else { "Add settings".into() };
        Dialog::new(&title, "What is left empty comes from a wider scope. Hosts apply them at once.")
            .fields(fields.into_iter().flatten().collect())
            .submit("Save", move |values| {
                let mut variables = kept.clone();
                variables.extend(values.pairs("variables")?.unwrap_or_default());
                let input = HostSettings {
                    max_running: values.number("running")?,
                    output_limit_bytes: values.number("output")?,
                    log_level: values.word("log"),
                    variables: Some(variables).filter(|variables| !variables.is_empty()),
                };
                let scope = Some(if is_fixed { scope.clone() } else { values.text("scope") })
                    .filter(|scope| !scope.is_empty());
                Ok(call(SetHostConfig {
                    scope: scope.ok_or_else(|| Error::invalid("give a scope"))?,
                    input,
                    version: Some(version),
                }))
            })
    };
    asking(label, dialog).class("small").unless(lacks_all(Permission::ManageHosts))
}

pub fn scopes() -> View {
    let cursor = param("cursor");
    let row = |config: &HostConfig| {
        parts![
            code(&config.scope),
            shown(&config.settings),
            &config.set_by,
            ago(config.set_at),
            edit("Edit", config.clone())
        ]
    };
    let none = || {
        empty(
            "No settings yet",
            "Each agent uses its own options until a scope says otherwise.",
            None::<View>,
        )
    };
    let configs = load(live::CONFIG, move || ListHostConfigs { cursor: cursor.get(), limit: None });
    let add = dynamic(|| edit("Add settings", HostConfig::default()).view());
    card(
        "Scopes",
        parts![add],
        configs.show(move |page| list(page, &["Scope", "Settings", "Set by", "When", ""], row, none)),
    )
}

pub fn of_host(name: String) -> View {
    let (scope, asked) = (name.to_lowercase(), name);
    let applied = load(live::HOSTS, move || GetAppliedConfig { name: asked.clone() });
    let may_list = || lacks_all(Permission::ManageHosts).is_none();
    let configs =
        load_if(live::CONFIG, move || may_list().then_some(ListHostConfigs { cursor: None, limit: ALL }));
    let own = dynamic(move || {
        let known =
            configs.get().and_then(|page| page.items.iter().find(|config| config.scope == scope).cloned());
        edit("Edit its own", known.unwrap_or(HostConfig { scope: scope.clone(), ..HostConfig::default() }))
            .view()
    });
    let body = applied.show(|applied| {
        let state = if applied.applied {
            status("applied")
        } else {
            status::labelled("pending", "not confirmed by the host".into())
        };
        padded(parts![facts(vec![
            ("In force", some(shown(&applied.settings))),
            ("From", (!applied.scopes.is_empty()).then(|| tags(&applied.scopes))),
            ("State", some(state))
        ])])
    });
    card("Settings", parts![own], body)
}
