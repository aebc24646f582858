//! Join tokens, and the command that uses one.

use drover_model::hosts::{CreateJoinToken, JoinToken, ListJoinTokens, NewJoinToken, RevokeJoinToken};
use drover_model::releases::{GetInstaller, Installer};

use crate::pages::prelude::*;

fn show_command(made: JoinToken) {
    let text = format!(
        "Run this on the machine. It enrols {}, and is shown only this once.",
        count(made.uses_left, "host")
    );
    let token = made.token.unwrap_or_default();
    let body = move || {
        let (installer, token) = (load(live::ONCE, || GetInstaller {}), token.clone());
        dynamic(move || {
            let Installer { sh, powershell } = installer.get().as_deref().cloned().unwrap_or_default();
            let installing = [
                ("To install it on Linux, as root", sh),
                ("To install it on Windows, in an administrator's PowerShell", powershell),
            ];
            let lines = installing.into_iter().filter_map(|(label, line)| {
                Some(fold(label, false, parts![Dialog::secret(Installer::with_token(&line?, &token))]))
            });
            stack![Dialog::secret(format!("drover-agent --join {token}")), lines.collect::<Vec<_>>()]
        })
    };
    Dialog::new("Enrol with this command", &text).body(body).open();
}

pub fn enrol() -> Button {
    let dialog = || {
        let fields = vec![
            Field::line("uses", "How many hosts").value(1),
            Field::line("ttl", "Valid for").value("1h"),
            Field::area("labels", "Labels")
                .example("env=prod")
                .hint("KEY=VALUE on each line. Labels may decide access."),
            Field::line("names", "Names allowed").example("web-*"),
            Field::line("ephemeral", "Remove once offline for").hint("Leave it empty to keep the hosts."),
        ];
        Dialog::new("Enrol hosts", "This makes a join token.").fields(fields).submit(
            "Make the command",
            |values| {
                let input = NewJoinToken {
                    uses: values.number("uses")?,
                    ttl_s: values.seconds("ttl")?,
                    labels: values.pairs("labels")?,
                    names: values.optional("names"),
                    ephemeral_s: values.seconds("ephemeral")?,
                };
                Ok(call_then(CreateJoinToken { input: Some(input) }, show_command))
            },
        )
    };
    asking("Enrol hosts", dialog).class("primary").unless(lacks_all(Permission::ManageHosts))
}

pub fn first_host() -> View {
    let steps = stack![listing("drover-agent --join \"$(drover join-token)\""), dynamic(|| enrol().view())];
    empty(
        "No hosts yet",
        "Start the agent on a machine with a join token. It dials out, so the machine needs no open port.",
        steps,
    )
}

pub fn tokens() -> View {
    let cursor = param("cursor");
    let row = |token: &JoinToken| {
        let (id, uses) = (token.id.clone(), token.uses_left);
        let revoke = asking("Revoke", move || {
            let (id, text) = (
                id.clone(),
                format!("It could still enrol {}. Those that it has enrolled stay.", count(uses, "host")),
            );
            Dialog::new("Revoke this join token?", &text)
                .submit("Revoke the token", move |_| Ok(call(RevokeJoinToken { id: id.clone() })))
                .dangerous()
        });
        parts![
            &token.created_by,
            token.uses_left,
            tags(pair_texts(&token.labels)),
            code(token.names.as_deref().unwrap_or("*")),
            ago(token.expires_at),
            revoke.class("small")
        ]
    };
    let none =
        || empty("No join token can be used", "One is listed until it is used up or expires.", enrol());
    let tokens = load(live::HOSTS, move || ListJoinTokens { cursor: cursor.get(), limit: None });
    panel(
        tokens.show(move |page| {
            list(page, &["Made by", "Uses left", "Labels", "Names", "Expires", ""], row, none)
        }),
    )
}
