//! Published modules, and publishing one.

pub mod one;
mod records;

use drover_model::modules::{ListModules, Module, Publication, PublishModule};

use crate::pages::prelude::*;

fn may_not_publish() -> Option<String> {
    lacks_all(Permission::ManageModules).and(lacks(Permission::Publish))
}

fn publish() -> Button {
    let dialog = || {
        let fields = vec![
            Field::file("digest", "Package").hint(
                "A .tar.gz with module.toml at its top. `drover module publish` also builds Java and C#.",
            ),
            Field::check("activate", "Make it the active version").value(true),
            Field::line("hosts", "Or put it on trial on").example("env=staging"),
        ];
        Dialog::new("Upload a module", "A version never changes once it is published.").fields(fields).submit(
            "Publish",
            |values| {
                let digest = values
                    .optional("digest")
                    .ok_or_else(|| Error::invalid("choose a package, and wait until it has been uploaded"))?;
                let input = Publication {
                    digest,
                    activate: Some(values.flag("activate") || values.optional("hosts").is_some()),
                    hosts: values.optional("hosts"),
                };
                Ok(call_then(PublishModule { input }, |version| {
                    address::go(&format!("/modules/{}", version.manifest.name))
                }))
            },
        )
    };
    asking("Upload a module", dialog).class("primary").unless(may_not_publish())
}

pub fn page() -> View {
    let cursor = param("cursor");
    let modules = load(live::CONFIG, move || ListModules { cursor: cursor.get(), limit: None });
    let row = |module: &Module| {
        let (active, trial) = (
            module.active.as_ref().map(|active| &active.manifest),
            module.trial.as_ref().map(|trial| &trial.manifest),
        );
        parts![
            link(&format!("/modules/{}", module.name), &module.name),
            active.map_or_else(|| quiet("none"), |active| code(&active.version)),
            trial.map(|trial| code(&trial.version)),
            active.or(trial).map(|manifest| manifest.language.as_str()),
            active.or(trial).and_then(|manifest| manifest.description.as_ref()).map(quiet),
        ]
    };
    let none = || {
        empty(
            "No modules yet",
            "A module is code in Shell, Python, Java or C# that hosts can run. Start one with:",
            stack![listing("drover module new disk --language python"), publish()],
        )
    };
    stack![
        heading(None, "Modules", "", parts![dynamic(|| publish().view())]),
        panel(modules.show(move |page| list(
            page,
            &["Module", "Active", "On trial", "Language", "Description"],
            row,
            none
        ))),
    ]
}
