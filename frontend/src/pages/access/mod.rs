//! Who may do what.

mod grants;
pub mod rights;
mod rules;
mod tokens;
mod users;

use std::collections::BTreeSet;

use crate::api::Call;
use crate::pages::prelude::*;

pub fn page() -> View {
    let sections: &[Tab<()>] = &[
        ("Users", |()| users::users()),
        ("Groups", |()| users::groups()),
        ("Roles", |()| grants::roles()),
        ("Grants", |()| grants::grants()),
        ("Tokens", |()| tokens::tokens(None)),
        ("Approval rules", |()| rules::rules()),
    ];
    stack![heading(None, "Access", "", Vec::new()), tabs((), sections)]
}

/// A small button for those who manage access.
fn managing(label: &str, make: impl Fn() -> Dialog + Send + Sync + 'static) -> Button {
    asking(label, make).class("small").unless(lacks_all(Permission::ManageAccess))
}

/// `key` is the name or id that `remove` takes.
fn removal(title: String, text: &'static str, key: &str, remove: fn(String) -> Call) -> Button {
    let key = key.to_owned();
    managing("Remove", move || {
        let key = key.clone();
        Dialog::new(&title, text).submit("Remove it", move |_| Ok(remove(key.clone()))).dangerous()
    })
}

/// `otherwise` says what it means to have none.
fn limit(names: &Option<BTreeSet<String>>, otherwise: &str) -> View {
    names.as_ref().map_or_else(|| quiet(otherwise), tags)
}

fn user_link(name: &str) -> View {
    link(&format!("/access/users/{}", address::encode(name)), name)
}

fn permission_fields(ticked: &BTreeSet<Permission>) -> impl Iterator<Item = Field> {
    Permission::ALL.iter().map(|permission| {
        Field::check(permission.as_str(), permission.as_str()).value(ticked.contains(permission))
    })
}

fn ticked_permissions(values: Values) -> BTreeSet<Permission> {
    Permission::ALL.iter().copied().filter(|permission| values.flag(permission.as_str())).collect()
}
