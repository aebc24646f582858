//! Roles, and the grants that give them out.

use drover_model::Page;
use drover_model::access::{
    CreateGrant, Grant, ListGrants, ListRoles, ListUsers, NewGrant, RemoveGrant, RemoveRole, Role, RoleSpec,
    SetRole,
};

use super::{managing, permission_fields, removal, ticked_permissions, user_link};
use crate::pages::prelude::*;

/// A new role has no name yet.
fn set_role(label: &str, role: Role, roles: Remote<Page<Role>>) -> Button {
    managing(label, move || {
        let (name, is_new) = (role.name.clone(), role.name.is_empty());
        let fields = is_new
            .then(|| Field::line("name", "Name"))
            .into_iter()
            .chain(permission_fields(&role.permissions))
            .collect();
        let title = if is_new { "Add a role".into() } else { format!("Edit {name}") };
        Dialog::new(&title, "Every grant of the role gives these permissions at once.").fields(fields).submit(
            "Save the role",
            move |values| {
                let new = || new_name(values, "a role's name", roles.get(), |role| &role.name);
                let name = if is_new { new()? } else { name.clone() };
                Ok(call(SetRole { name, input: RoleSpec { permissions: ticked_permissions(values) } }))
            },
        )
    })
}

pub fn roles() -> View {
    let roles = load(live::CONFIG, || ListRoles { cursor: None, limit: ALL });
    let row = move |role: &Role| {
        let remove = removal(
            format!("Remove the role {}?", role.name),
            "No grant may still give it.",
            &role.name,
            |name| call(RemoveRole { name }),
        );
        let actions = [set_role("Edit", role.clone(), roles), remove]
            .map(|action| action.only_if(!role.built_in, "This role is built in.").view());
        parts![
            span("strong", &role.name),
            tags(role.permissions.iter().map(|permission| permission.as_str())),
            block("row", actions.into())
        ]
    };
    card(
        "Roles",
        parts![dynamic(move || set_role("Add a role", Role::default(), roles).view())],
        roles.show(move |page| list(page, &["Role", "Permissions", ""], row, screens::loading)),
    )
}

pub fn add(user: String) -> View {
    let may_list = || lacks_all(Permission::ManageAccess).is_none();
    let roles = load_if(live::CONFIG, move || may_list().then_some(ListRoles { cursor: None, limit: ALL }));
    let users = load_if(live::CONFIG, move || may_list().then_some(ListUsers { cursor: None, limit: ALL }));
    let dialog = move || {
        let fields = vec![
            Field::suggesting(
                "user",
                "User",
                users.get().unwrap_or_default().items.iter().map(|user| user.name.clone()).collect(),
            )
            .value(&user),
            Field::line("group", "Or group"),
            Field::choice(
                "role",
                "Role",
                None,
                roles.get().unwrap_or_default().items.iter().map(|role| &role.name),
            )
            .value("viewer"),
            Field::target("hosts", "Hosts").hint("The default is all hosts."),
            Field::line("run_as", "May run as")
                .example("deploy, www")
                .hint("* is anyone. Without it, a role that runs may only ping."),
            Field::line("modules", "Only these modules"),
            Field::line("queues", "Only these saved queues"),
            Field::line("secrets", "Secrets that it may use"),
        ];
        Dialog::new("Add a grant", "It gives a role to a user or a group, within these limits.")
            .fields(fields)
            .submit("Add the grant", |values| {
                let [modules, queues, secrets, run_as] =
                    ["modules", "queues", "secrets", "run_as"].map(|name| values.names(name));
                let [user, group, hosts] = ["user", "group", "hosts"].map(|name| values.optional(name));
                Ok(call(CreateGrant {
                    input: NewGrant {
                        user,
                        group,
                        role: values.text("role"),
                        hosts,
                        modules,
                        queues,
                        secrets,
                        run_as,
                    },
                }))
            })
    };
    dynamic(move || {
        managing("Add a grant", dialog.clone())
            .only_if(roles.get().is_some(), "The roles are still being read.")
            .view()
    })
}

pub fn remove(grant: &Grant) -> Button {
    let title = format!("Take {} away from {}?", grant.role, joined(grant.user.iter().chain(&grant.group)));
    removal(title, "It holds at once, also for work that has started.", &grant.id, |id| {
        call(RemoveGrant { id })
    })
}

pub fn grants() -> View {
    let cursor = param("cursor");
    let grants = load(live::CONFIG, move || ListGrants { user: None, cursor: cursor.get(), limit: None });
    let row = |grant: &Grant| {
        let limits = [
            ("as", &grant.run_as),
            ("modules", &grant.modules),
            ("queues", &grant.queues),
            ("secrets", &grant.secrets),
        ];
        let limits =
            limits.iter().filter_map(|(what, names)| Some(format!("{what}: {}", joined(names.as_ref()?))));
        let holder = grant
            .user
            .as_deref()
            .map_or_else(|| parts![quiet("group "), grant.group.as_ref()].view(), user_link);
        parts![
            holder,
            &grant.role,
            grant.hosts.as_ref().map_or_else(|| quiet("all"), code),
            tags(limits),
            quiet(&grant.created_by),
            remove(grant)
        ]
    };
    card(
        "Grants",
        parts![add(String::new())],
        grants.show(move |page| {
            list(page, &["To", "Role", "Hosts", "Limits", "Given by", ""], row, screens::loading)
        }),
    )
}
