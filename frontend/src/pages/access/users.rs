//! Users, service accounts and groups.

use drover_model::access::{
    CreateUser, Group, ListGroups, ListUsers, NewUser, RemoveUser, UpdateUser, User, UserChange, UserKind,
};

use super::{managing, removal, user_link};
use crate::pages::prelude::*;

fn typed_password(values: Values) -> Option<String> {
    Some(values.exact("password")).filter(|password| !password.is_empty())
}

fn add() -> Button {
    managing("Add a user", || {
        let fields = vec![
            Field::line("name", "Name"),
            Field::password("password", "Password").hint("Without one, the user has only tokens."),
            Field::line("groups", "Groups").example("ops, dba"),
            Field::check("service", "A service account").hint("It has no password, and cannot approve."),
        ];
        Dialog::new("Add a user", "They can do nothing until they have a grant.").fields(fields).submit(
            "Add the user",
            |values| {
                let input = NewUser {
                    name: values.text("name"),
                    password: typed_password(values),
                    service: Some(values.flag("service")),
                    groups: values.names("groups"),
                };
                Ok(call(CreateUser { input }))
            },
        )
    })
}

fn edit(user: User) -> Button {
    managing("Edit", move || {
        let (user, groups) = (user.clone(), joined(&user.groups));
        let fields = [
            (user.kind == UserKind::Person).then(|| {
                Field::password("password", "New password")
                    .hint("It ends their sessions. Leave it empty to keep the old one.")
            }),
            (user.kind != UserKind::Sso).then(|| Field::line("groups", "Groups").value(&groups)),
            Some(Field::check("disabled", "Disabled").value(user.disabled)),
        ];
        Dialog::new(&format!("Edit {}", user.name), "").fields(fields.into_iter().flatten().collect()).submit(
            "Save",
            move |values| {
                let has_new_groups = user.kind != UserKind::Sso && values.exact("groups") != groups;
                let input = UserChange {
                    password: typed_password(values),
                    disabled: Some(values.flag("disabled")),
                    groups: has_new_groups.then(|| values.names("groups").unwrap_or_default()),
                };
                Ok(call(UpdateUser { name: user.name.clone(), input }))
            },
        )
    })
}

pub fn users() -> View {
    let cursor = param("cursor");
    let users = load(live::CONFIG, move || ListUsers { cursor: cursor.get(), limit: None });
    let row = |user: &User| {
        let remove = removal(
            format!("Remove {}?", user.name),
            "Their tokens and grants go too, and their work goes to no further host.",
            &user.name,
            |name| call(RemoveUser { name }),
        );
        parts![
            user_link(&user.name),
            status(if user.disabled { "disabled" } else { "active" }),
            user.kind.as_str(),
            tags(&user.groups),
            ago(user.created_at),
            row![edit(user.clone()), remove]
        ]
    };
    card(
        "Users",
        parts![dynamic(|| add().view())],
        users.show(move |page| {
            list(page, &["Name", "State", "Kind", "Groups", "Added", ""], row, screens::loading)
        }),
    )
}

pub fn groups() -> View {
    let cursor = param("cursor");
    let groups = load(live::CONFIG, move || ListGroups { cursor: cursor.get(), limit: None });
    let row = |group: &Group| {
        parts![
            &group.name,
            span("names", group.members.iter().map(|name| user_link(name)).collect::<Vec<_>>())
        ]
    };
    let none = || {
        empty(
            "No groups yet",
            "A group exists once a user is in it, or a grant names it.",
            link_button("button", "/access", "Edit a user"),
        )
    };
    card("Groups", Vec::new(), groups.show(move |page| list(page, &["Group", "Members"], row, none)))
}
