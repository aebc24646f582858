//! One module: its parameters, versions and Tasker.

use drover_model::modules::{
    ActivateModule, Activation, GetModule, ListModuleVersions, Module, ModuleVersion, SetTasker,
    TaskerAccount,
};

use super::{may_not_publish, records};
use crate::pages::prelude::*;

type State = (StoredValue<String>, Remote<Module>);

pub fn page(name: String) -> View {
    let name = StoredValue::new(name);
    let module = load(live::CONFIG, move || GetModule { name: name.get_value() });
    let sections: &[Tab<State>] =
        &[("Overview", overview), ("Versions", versions), ("Records", |(name, _)| records::page(name))];
    module.once_loaded(move |_| {
        stack![module.show(move |module| top(name, module)), tabs((name, module), sections)]
    })
}

fn top(name: StoredValue<String>, module: &Module) -> View {
    let is_usable = module.active.is_some() || module.trial.is_some();
    let deactivate = asking("Deactivate", move || {
        let name = name.get_value();
        Dialog::new(
            &format!("Deactivate {name}?"),
            "It can no longer be called on any host, by people, queues or crons.",
        )
        .submit("Deactivate the module", move |_| {
            Ok(call(ActivateModule { name: name.clone(), input: Activation::default() }))
        })
        .dangerous()
    });
    let run = button("Run", move || address::go(&address::to("/run", &[("module", &name.get_value())])))
        .class("primary");
    let actions = [deactivate.unless(may_not_publish()), run.unless(lacks(Permission::Run))]
        .map(|action| action.only_if(is_usable, "No version is active.").view());
    let state = module.active.as_ref().map_or_else(
        || status("inactive"),
        |active| status::labelled("active", format!("version {}", active.manifest.version)),
    );
    heading(Some(("Modules", "/modules")), &module.name, span("pill", state), actions.into())
}

fn overview((name, module): State) -> View {
    module.show(move |module| {
        let Some(ModuleVersion { manifest, digest, .. }) = module.active.as_ref().or(module.trial.as_ref())
        else {
            return panel(empty(
                "No version is active",
                "Activate one to let it be called.",
                link_button("button", &address::with(&[("tab", "versions")]), "See the versions"),
            ));
        };
        let account = module.tasker_account.clone();
        let set_tasker = asking("Set the Tasker's account", move || {
            let (name, field) = (
                name.get_value(),
                Field::line("account", "Service account")
                    .value(joined(&account))
                    .hint("Leave it empty to turn the Tasker off."),
            );
            Dialog::new(
                &format!("The Tasker of {name}"),
                "The queues that it returns run with this account's grants.",
            )
            .fields(vec![field])
            .submit("Save", move |values| {
                Ok(call(SetTasker {
                    name: name.clone(),
                    input: TaskerAccount { account: values.optional("account") },
                }))
            })
        });
        let tasker = manifest.tasker.as_ref().map(|tasker| {
            let cron = module
                .cron_id
                .as_ref()
                .zip(module.tasker_account.as_ref())
                .map(|(id, account)| link(&format!("/crons/{id}"), format!("on, as {account}")));
            row![code(&tasker.rule), cron.unwrap_or_else(|| quiet("off"))]
        });
        let about = facts(vec![
            ("Description", manifest.description.as_ref().map(Part::view)),
            ("Language", some(manifest.language.as_str())),
            (
                "On trial",
                module.trial.as_ref().map(|trial| {
                    row![
                        code(&trial.manifest.version),
                        module.trial_hosts.as_ref().map(|hosts| parts!["on", code(hosts)])
                    ]
                }),
            ),
            ("Processor", some(if manifest.has_processor() { "yes" } else { "no" })),
            ("Tasker", tasker),
            ("SHA-256", some(code(digest))),
        ]);
        let params = manifest.params.iter().flatten().map(|(name, param)| {
            let kind = param.choices.as_ref().map_or(param.r#type.unwrap_or_default().to_string(), joined);
            parts![
                code(name),
                kind,
                param.default.as_ref().map_or_else(|| quiet("required"), |default| code(default.to_string())),
                param.description.as_ref().map(quiet)
            ]
        });
        let params: Vec<Vec<View>> = params.collect();
        let set_tasker = set_tasker
            .class("small")
            .unless(lacks_all(Permission::ManageModules))
            .only_if(manifest.tasker.is_some(), "This version has no Tasker.");
        stack![
            card("About", parts![set_tasker], padded(parts![about])),
            (!params.is_empty()).then(|| card(
                "Parameters",
                Vec::new(),
                table(&["Name", "Type", "Default", "Description"], params)
            ))
        ]
    })
}

fn versions((name, module): State) -> View {
    let cursor = param("cursor");
    let versions = load(live::CONFIG, move || ListModuleVersions {
        name: name.get_value(),
        cursor: cursor.get(),
        limit: ALL,
    });
    let row = move |version: &ModuleVersion| {
        let (module, number) = (module.get().unwrap_or_default(), version.manifest.version.clone());
        let [is_active, is_on_trial] =
            [&module.active, &module.trial].map(|used| used.as_ref() == Some(version));
        let activate = asking("Activate", move || {
            let (name, number) = (name.get_value(), number.clone());
            Dialog::new(
                &format!("Activate {name} {number}?"),
                "New jobs run it on every host. A job that has started keeps its own version.",
            )
            .fields(vec![
                Field::line("hosts", "Only on trial on")
                    .example("env=staging")
                    .hint("Leave it empty for all hosts."),
            ])
            .submit("Activate this version", move |values| {
                Ok(call(ActivateModule {
                    name: name.clone(),
                    input: Activation { version: Some(number.clone()), hosts: values.optional("hosts") },
                }))
            })
        });
        let state = is_active
            .then(|| status("active"))
            .or(is_on_trial.then(|| status::labelled("pending", "on trial".into())));
        let activate = activate
            .class("small")
            .unless(may_not_publish())
            .only_if(!is_active || module.trial.is_some(), "It is the active version.");
        parts![
            code(&version.manifest.version),
            state,
            format!("{} KiB", version.size.div_ceil(1024)),
            &version.published_by,
            ago(version.published_at),
            activate
        ]
    };
    panel(versions.show(move |page| {
        let newest_first =
            drover_model::Page { items: page.items.iter().rev().cloned().collect(), next: page.next.clone() };
        list(&newest_first, &["Version", "State", "Size", "Published by", "When", ""], row, screens::loading)
    }))
}
