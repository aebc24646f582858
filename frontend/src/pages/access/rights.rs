//! What one user can do, grant by grant.

use drover_model::access::{ChangePassword, Grant, ListGrants, ListRoles, ListUsers, PasswordChange, Role};
use drover_model::overview::GetHostIndex;
use drover_model::rights::{ADMIN, ANY, Allowance, Rights, built_in_roles};

use super::{grants, limit, tokens};
use crate::pages::prelude::*;

fn phrase(permission: Permission) -> &'static str {
    match permission {
        Permission::View => "see hosts and work",
        Permission::Run => "run work",
        Permission::Approve => "approve others' work",
        Permission::Audit => "read the audit log",
        Permission::Publish => "publish modules",
        Permission::ManageModules => "manage modules",
        Permission::ManageSecrets => "manage secrets",
        Permission::ManageHosts => "manage hosts",
        Permission::ManageQueues => "save queues",
        Permission::ManageAccess => "manage access",
        Permission::ManageSettings => "manage settings",
    }
}

/// By the scheduler's own rules, since a limit on a grant takes some of its role's permissions away.
fn abilities(grant: &Grant, role: &Role) -> Vec<&'static str> {
    let rights = Rights {
        grants: Allowance::of_grant(grant, role).into_iter().map(Into::into).collect(),
        scope: None,
    };
    let holds = |permission: &Permission| match permission {
        Permission::View => rights.sees_something(),
        Permission::Run | Permission::Approve => rights.has_somewhere(*permission),
        Permission::Audit => rights.has_somewhere(*permission) && !rights.limits_kinds(),
        Permission::Publish => {
            rights.may_publish(grant.modules.iter().flatten().next().map_or(ANY, String::as_str))
        }
        other => rights.has_everywhere(*other),
    };
    Permission::ALL.iter().copied().filter(holds).map(phrase).collect()
}

fn grant_card(grant: &Grant, role: Option<&Role>) -> View {
    let target = grant.hosts.clone().unwrap_or("*".into());
    let (href, shown) = (address::to("/hosts", &[("target", &target)]), code(&target));
    let hosts =
        load(live::HOSTS, move || GetHostIndex { target: Some(target.clone()), ..GetHostIndex::default() });
    let matched = dynamic(move || {
        hosts.get().map(|index| link(&href, format!("{} now", count(index.names.len(), "host")))).view()
    });
    let (is_admin, runs) =
        (grant.role == ADMIN, role.is_none_or(|role| role.permissions.contains(&Permission::Run)));
    let about = facts(vec![
        ("Can", role.map(|role| screens::sentence(&joined(abilities(grant, role))).view())),
        ("On", some(row![shown, matched])),
        ("Modules", some(limit(&grant.modules, "all"))),
        ("Only the saved queues", grant.queues.as_ref().map(tags)),
        ("As", runs.then(|| limit(&grant.run_as, if is_admin { "anyone" } else { "nobody, so only ping" }))),
        ("Secrets", runs.then(|| limit(&grant.secrets, if is_admin { "all" } else { "none" }))),
    ]);
    card(
        parts![&grant.role, grant.group.as_ref().map(|group| quiet(format!(", through the group {group}")))],
        parts![grants::remove(grant)],
        padded(parts![about]),
    )
}

fn grant_cards(grants: impl Fn() -> Vec<Grant> + Copy + Send + Sync + 'static) -> View {
    let may_list = || lacks_all(Permission::ManageAccess).and(lacks_all(Permission::Audit)).is_none();
    let roles = load_if(live::CONFIG, move || may_list().then_some(ListRoles { cursor: None, limit: ALL }));
    let roles = move || roles.get().map_or_else(|| built_in_roles().into(), |page| page.items.clone());
    let cards = move || match &grants()[..] {
        [] => panel(empty(
            "No grants",
            "With no grant, a user can sign in and nothing more. An admin gives one under Access.",
            None::<View>,
        )),
        grants => block(
            "pair",
            grants
                .iter()
                .map(|grant| grant_card(grant, roles().iter().find(|role| role.name == grant.role)))
                .collect(),
        ),
    };
    keyed(move || serde_json::json!([grants(), roles()]).to_string(), cards)
}

pub fn of_user(name: String) -> View {
    let name = StoredValue::new(name);
    let grants =
        load(live::CONFIG, move || ListGrants { user: Some(name.get_value()), cursor: None, limit: ALL });
    let top = heading(
        Some(("Access", "/access")),
        &format!("What {} can do", name.get_value()),
        "",
        parts![grants::add(name.get_value())],
    );
    let body = grants.once_loaded(move |_| {
        let users = load(live::CONFIG, || ListUsers { cursor: None, limit: ALL });
        let is_disabled = move || {
            users.get().is_some_and(|page| {
                page.items.iter().any(|user| user.disabled && user.name == name.get_value())
            })
        };
        stack![
            dynamic(move || is_disabled()
                .then(|| text!["notice warn"; "This user is disabled, and can do none of this."])
                .view()),
            grant_cards(move || grants.get().map(|page| page.items.clone()).unwrap_or_default()),
            tokens::tokens(Some(name.get_value())),
        ]
    });
    stack![top, body]
}

pub fn own() -> View {
    let (me, dialog) = (session::me(), || {
        let fields = vec![
            Field::password("old", "Current password").autocomplete("current-password"),
            Field::password("new", "New password"),
        ];
        Dialog::new("Change your password", "Your other sessions end.")
            .fields(fields)
            .without_reason()
            .submit("Change it", |values| {
                let input = PasswordChange {
                    current_password: values.exact("old"),
                    new_password: values.exact("new"),
                };
                Ok(call_then(ChangePassword { input }, |_| dialog::toast("Your password has been changed.")))
            })
    });
    let change = asking("Change password", dialog)
        .only_if(me.user.has_password, "You have no password. An admin sets the first one.");
    stack![
        heading(None, "What you can do", quiet(&me.user.name), parts![change]),
        grant_cards(|| session::me().grants.clone()),
        tokens::tokens(Some(me.user.name.clone()))
    ]
}
