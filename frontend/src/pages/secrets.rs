//! Secrets. Their values go in, and are never shown again.

use drover_model::Page;
use drover_model::secrets::{ListSecrets, RemoveSecret, Secret, SecretSpec, SetSecret};

use crate::pages::prelude::*;

/// With `before`, it replaces that one.
fn set(label: &str, before: Option<Secret>, secrets: Remote<Page<Secret>>) -> Button {
    let dialog = move || {
        let before = before.clone();
        let fields = [
            before.is_none().then(|| Field::line("name", "Name").example("prod-db")),
            Some(Field::area("value", "Value").hint("It is masked in output, and cannot be read back.")),
            Some(
                Field::target("hosts", "Hosts that may have it")
                    .value(joined(before.as_ref().map(|secret| &secret.hosts))),
            ),
        ];
        let title =
            before.as_ref().map_or("Add a secret".into(), |secret| format!("Replace {}", secret.name));
        Dialog::new(&title, "Commands get it as a variable.")
            .fields(fields.into_iter().flatten().collect())
            .submit("Save the secret", move |values| {
                let new = || new_name(values, "a secret's name", secrets.get(), |secret| &secret.name);
                let name = before.as_ref().map_or_else(new, |secret| Ok(secret.name.clone()))?;
                Ok(call(SetSecret {
                    name,
                    input: SecretSpec { value: values.exact("value"), hosts: values.text("hosts") },
                }))
            })
    };
    asking(label, dialog).unless(lacks_all(Permission::ManageSecrets))
}

pub fn page() -> View {
    let cursor = param("cursor");
    let secrets = load(live::CONFIG, move || ListSecrets { cursor: cursor.get(), limit: ALL });
    let add = move || set("Add a secret", None, secrets).class("primary");
    let row = move |secret: &Secret| {
        let name = secret.name.clone();
        let remove = asking("Remove", move || {
            let name = name.clone();
            Dialog::new(&format!("Remove {name}?"), "Work that needs it goes to no further host.")
                .submit("Remove the secret", move |_| Ok(call(RemoveSecret { name: name.clone() })))
                .dangerous()
        });
        let actions = row![
            set("Replace", Some(secret.clone()), secrets).class("small"),
            remove.class("small").unless(lacks_all(Permission::ManageSecrets))
        ];
        parts![
            code(&secret.name),
            link(&address::to("/hosts", &[("target", &secret.hosts)]), code(&secret.hosts)),
            &secret.set_by,
            ago(secret.set_at),
            actions
        ]
    };
    let none = move || {
        empty(
            "No secrets yet",
            "A secret reaches only the hosts that you name, and stays out of output and the audit log.",
            add(),
        )
    };
    stack![
        heading(None, "Secrets", "", parts![dynamic(move || add().view())]),
        panel(secrets.show(move |page| list(page, &["Name", "Hosts", "Set by", "When", ""], row, none)))
    ]
}
