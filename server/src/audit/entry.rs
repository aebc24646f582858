//! An entry on its way into the log.

use drover_model::Timestamp;
use drover_model::audit::Interface;
use drover_store::audit::PendingEntry;
use drover_store::jobs::{JobRow, Owner};
use ring::hmac;
use serde::Serialize;
use serde_json::{Value, json};

use super::work::Ended;
use crate::caller::Origin;
use crate::keys::Keys;

const REMOVED: &str = "[removed]";
/// A field holds a secret if its name has one of these in it, or one of the next as a whole word.
const SECRET_STEMS: [&str; 9] = [
    "passw",
    "passphrase",
    "secret",
    "token",
    "credential",
    "api_key",
    "apikey",
    "private_key",
    "access_key",
];
const SECRET_WORDS: [&str; 3] = ["pass", "pwd", "pw"];
/// A field whose name ends so only tells about a secret.
const HARMLESS_ENDINGS: [&str; 4] = ["_id", "_by", "_file", "_path"];
/// How Drover's own tokens start.
const SECRET_PREFIXES: [&str; 2] = ["drv_", "drj_"];
const SHORTEST_TOKEN: usize = 40;

/// The fields are in alphabetical order, which makes this the canonical JSON that is hashed.
#[derive(Serialize)]
pub struct Entry {
    action: String,
    actor: String,
    address: Option<String>,
    at: Timestamp,
    details: Details,
    host: Option<String>,
    id: String,
    interface: Interface,
    job_id: Option<String>,
    outcome: &'static str,
    reason: Option<String>,
    token: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details {
    Any(Value),
    /// Each host of each job gets one, and this is far quicker to make.
    Ended(Box<Ended>),
}

impl Entry {
    pub fn new(
        action: &str,
        actor: &str,
        token: Option<String>,
        Origin { interface, address, reason }: Origin,
    ) -> Self {
        let (action, actor, at, id) = (action.into(), actor.into(), crate::now(), crate::new_id());
        Self {
            action,
            actor,
            address,
            at,
            details: Details::Any(json!({})),
            host: None,
            id,
            interface,
            job_id: None,
            outcome: "ok",
            reason,
            token,
        }
    }

    /// What the scheduler does for someone, in their name.
    pub fn for_owner(action: &str, owner: &Owner, reason: &Option<String>) -> Self {
        let origin = Origin { interface: Interface::System, address: None, reason: reason.clone() };
        Self::new(action, &owner.name, owner.token_id.clone(), origin)
    }

    pub fn for_work(action: &str, job: &JobRow) -> Self {
        Self::for_owner(action, &job.record.owner, &job.record.spec.reason).job(&job.record.id)
    }

    pub fn actor(&self) -> &str {
        &self.actor
    }

    pub fn host(self, name: &str) -> Self {
        Self { host: Some(name.into()), ..self }
    }

    pub fn job(self, id: &str) -> Self {
        Self { job_id: Some(id.into()), ..self }
    }

    pub fn outcome(self, outcome: &'static str) -> Self {
        Self { outcome, ..self }
    }

    pub fn refused(self) -> Self {
        self.outcome("refused")
    }

    pub fn reason(self, reason: Option<String>) -> Self {
        Self { reason: reason.or(self.reason), ..self }
    }

    pub fn details(self, details: Value) -> Self {
        Self { details: Details::Any(details), ..self }
    }

    pub(super) fn ended(self, ended: Ended) -> Self {
        Self { details: Details::Ended(ended.into()), ..self }
    }

    pub fn change<T: Serialize>(self, before: Option<&T>, after: Option<&T>) -> Self {
        self.details(json!({"before": before, "after": after}))
    }

    pub fn into_pending(mut self, keys: &Keys) -> PendingEntry {
        match &mut self.details {
            Details::Any(details) => remove_secrets(details),
            Details::Ended(ended) => ended.texts().for_each(remove_tokens),
        }
        self.reason.iter_mut().for_each(remove_tokens);
        let entry = serde_json::to_string(&self).expect("plain data");
        PendingEntry { mac: hmac::sign(&keys.audit_mac, entry.as_bytes()).as_ref().to_vec(), entry }
    }
}

fn names_secret(name: &str) -> bool {
    (SECRET_STEMS.iter().any(|stem| name.contains(stem))
        || name.split(['_', '-']).any(|word| SECRET_WORDS.contains(&word)))
        && !HARMLESS_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

pub fn remove_secrets(value: &mut Value) {
    match value {
        Value::String(text) => remove_tokens(text),
        Value::Array(items) => items.iter_mut().for_each(remove_secrets),
        Value::Object(fields) => {
            for (name, value) in fields {
                if names_secret(&name.to_lowercase()) {
                    // A typed parameter has its values one level down.
                    let is_plain = |value: &&mut Value| value.is_string() || value.is_number();
                    let typed = value
                        .as_object_mut()
                        .into_iter()
                        .flatten()
                        .filter(|(key, _)| ["default", "choices"].contains(&key.as_str()));
                    typed.for_each(|(_, inner)| {
                        *inner = if inner.is_array() { json!([REMOVED]) } else { REMOVED.into() }
                    });
                    Some(&mut *value).filter(is_plain).into_iter().for_each(|value| *value = REMOVED.into());
                }
                remove_secrets(value);
            }
        }
        _ => {}
    }
}

fn remove_tokens(text: &mut String) {
    for prefix in SECRET_PREFIXES.into_iter().filter(|prefix| text.contains(prefix)).collect::<Vec<_>>() {
        let (mut clean, mut rest) = (String::new(), text.as_str());
        while let Some(start) = rest.find(prefix) {
            let word = rest[start..]
                .split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
                .next()
                .unwrap_or_default();
            clean.extend([&rest[..start], if word.len() < SHORTEST_TOKEN { word } else { REMOVED }]);
            rest = &rest[start + word.len()..];
        }
        *text = clean + rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_written_with_its_keys_in_order() {
        let entry =
            Entry::new("a", "b", None, Origin::default()).details(json!({"z": 1, "a": {"y": "é\n", "b": 2}}));
        let text = serde_json::to_string(&entry).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap().to_string(), text);
        assert!(text.contains(r#"{"a":{"b":2,"y":"é\n"},"z":1}"#));
    }

    #[test]
    fn secrets_are_removed_and_the_rest_stays() {
        let token = format!("drv_{}", "a".repeat(48));
        let mut details = json!({"params": {"DB_Password": "x", "command": format!("modprobe drv_usb; T={token} go")}, "token_id": "t"});
        remove_secrets(&mut details);
        assert_eq!(
            details,
            json!({"params": {"DB_Password": REMOVED, "command": "modprobe drv_usb; T=[removed] go"}, "token_id": "t"})
        );
        assert!(
            ["aws_secret_access_key", "secret_key", "db_pass", "pgpassword"].into_iter().all(names_secret)
        );
        assert!(!["passes", "bypass", "key", "token_file"].into_iter().any(names_secret));
    }
}
