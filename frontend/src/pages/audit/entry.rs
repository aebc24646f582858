//! One audit entry, with what it changed.

use drover_model::audit::{AuditEntry, ListAudit};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

use super::subjects;
use crate::pages::prelude::*;

pub fn page(seq: i64) -> View {
    load(live::ONCE, move || ListAudit {
        after_seq: Some((seq - 1).max(0)),
        limit: Some(1),
        ..ListAudit::default()
    })
    .show(move |page| {
        page.items
            .iter()
            .find(|entry| entry.seq == seq)
            .map_or_else(|| screens::failure(Error::not_found("there is no such entry")), entry)
    })
}

/// Each value by its path.
fn flatten(path: String, value: &Value, into: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| {
            flatten(if path.is_empty() { key.clone() } else { format!("{path}.{key}") }, value, into)
        }),
        Value::Null => {}
        value => _ = into.insert(path, value.as_str().map_or_else(|| value.to_string(), Into::into)),
    }
}

fn flat(value: &Value) -> BTreeMap<String, String> {
    let mut values = BTreeMap::new();
    flatten(String::new(), value, &mut values);
    values
}

fn entry(entry: &AuditEntry) -> View {
    let mut details = entry.details.clone();
    let [before, after] = ["before", "after"].map(|side| {
        flat(&details.as_object_mut().and_then(|fields| fields.remove(side)).unwrap_or_default())
    });
    let changes = before.keys().chain(after.keys()).collect::<BTreeSet<_>>().into_iter().map(|path| {
        let (old, new) = (before.get(path), after.get(path));
        let side = |value: Option<&String>, class: &str| {
            value.map(|value| span(if old == new { "code quiet" } else { class }, value))
        };
        (
            old == new,
            parts![
                parts![code(path), (old != new).then(|| span("unseen", " (changed)"))],
                side(old, "code removed"),
                side(new, "code added")
            ],
        )
    });
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by_key(|(is_same, _)| *is_same);
    let about = facts(vec![
        ("When", some(parts![ago(entry.at), quiet(format!(" {}", entry.at))])),
        ("Actor", some(link(&address::to("/audit", &[("actor", &entry.actor)]), &entry.actor))),
        (
            "Through",
            some(format!(
                "{}{}",
                entry.interface,
                joined(entry.address.as_ref().map(|address| format!(", from {address}")))
            )),
        ),
        ("Token", entry.token.as_ref().map(code)),
        ("About", some(subjects(entry))),
        ("Reason", entry.reason.as_ref().map(Part::view)),
        ("Entry", some(entry.seq.to_string())),
        ("Hash", some(code(&entry.hash))),
    ]);
    let details = flat(&details);
    stack![
        heading(Some(("Audit", "/audit")), &entry.action, span("pill", status(&entry.outcome)), Vec::new()),
        panel(padded(parts![about])),
        (!changes.is_empty()).then(|| card(
            "Before and after",
            Vec::new(),
            table(&["Field", "Before", "After"], changes.into_iter().map(|(_, row)| row).collect())
        )),
        (!details.is_empty()).then(|| card(
            "Details",
            Vec::new(),
            padded(parts![facts(
                details.iter().map(|(path, value)| (&**path, some(span("code lines-kept", value)))).collect()
            )])
        )),
    ]
}
