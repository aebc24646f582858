//! API tokens and sessions.

use drover_model::access::{CreateToken, ListTokens, NewToken, RevokeToken, Scope, Token};

use super::{permission_fields, ticked_permissions, user_link};
use crate::pages::prelude::*;

fn add(user: String) -> Button {
    let is_for_another = !user.is_empty() && user != session::me().user.name;
    let dialog = move || {
        let user = Field::line("user", "For the user").value(if user.is_empty() {
            session::me().user.name.clone()
        } else {
            user.clone()
        });
        let fields = [
            Field::line("name", "What it is for").example("deploy pipeline"),
            user,
            Field::line("ttl", "Valid for").value("90d"),
            Field::line("hosts", "Only on these hosts"),
            Field::line("run_as", "Only as these accounts"),
            Field::line("queues", "Only these saved queues"),
            Field::line("secrets", "Only these secrets"),
            Field::line("modules", "Only these modules")
                .hint("To narrow it to some permissions, tick them below."),
        ];
        Dialog::new("Make a token", "It can do what its user can, unless you narrow it.")
            .fields(fields.into_iter().chain(permission_fields(&Default::default())).collect())
            .submit("Make the token", |values| {
                let permissions = Some(ticked_permissions(values)).filter(|ticked| !ticked.is_empty());
                let scope = Some(Scope {
                    permissions,
                    hosts: values.optional("hosts"),
                    modules: values.names("modules"),
                    queues: values.names("queues"),
                    secrets: values.names("secrets"),
                    run_as: values.names("run_as"),
                })
                .filter(|scope| *scope != Scope::default());
                let input = Some(NewToken {
                    user: values.optional("user"),
                    name: values.optional("name"),
                    ttl_s: values.seconds("ttl")?,
                    scope,
                });
                Ok(call_then(CreateToken { input }, |made| {
                    Dialog::reveal(
                        "Your new token",
                        "Keep it safe. It is shown only this once.",
                        made.token.unwrap_or_default(),
                    )
                }))
            })
    };
    asking("Make a token", dialog)
        .class("small")
        .unless(lacks_all(Permission::ManageAccess).filter(|_| is_for_another))
}

fn narrowing(Scope { permissions, hosts, modules, queues, secrets, run_as }: &Scope) -> View {
    let named = [("as", run_as), ("modules", modules), ("queues", queues), ("secrets", secrets)]
        .map(|(what, names)| (what, names.as_ref().map(joined)));
    let limits = [("permissions", permissions.as_ref().map(joined)), ("hosts", hosts.clone())]
        .into_iter()
        .chain(named);
    tags(limits.filter_map(|(what, names)| Some(format!("{what}: {}", names?))))
}

/// With no `user`, all that may be seen.
pub fn tokens(user: Option<String>) -> View {
    let (cursor, add) = (param("cursor"), add(user.clone().unwrap_or_default()));
    let tokens =
        load(live::CONFIG, move || ListTokens { user: user.clone(), cursor: cursor.get(), limit: None });
    let row = |token: &Token| {
        let (id, me, title) =
            (token.id.clone(), session::me(), format!("Revoke this {} token of {}?", token.kind, token.user));
        let revoke = asking("Revoke", move || {
            let id = id.clone();
            Dialog::new(
                &title,
                "It stops working at once. Work that an API token started goes to no further host.",
            )
            .submit("Revoke the token", move |_| Ok(call(RevokeToken { id: id.clone() })))
            .dangerous()
        });
        let revoke = revoke
            .class("small")
            .unless(lacks_all(Permission::ManageAccess).filter(|_| token.user != me.user.name));
        let kind = parts![
            token.kind.as_str(),
            token.scope.as_ref().map(|scope| parts![", narrowed ", narrowing(scope)]),
            (token.id == me.token.id).then(|| quiet(" (this one)"))
        ];
        parts![
            user_link(&token.user),
            kind,
            token.name.as_ref(),
            ago(token.created_at),
            token.expires_at.map_or_else(|| quiet("never"), ago),
            revoke
        ]
    };
    let none = || empty("No tokens", "A token lets the CLI or another system act as its user.", None::<View>);
    card(
        "Tokens and sessions",
        parts![add],
        tokens.show(move |page| list(page, &["User", "Kind", "For", "Made", "Expires", ""], row, none)),
    )
}
