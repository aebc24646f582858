//! The small collections, which are read whole or by id: users, tokens, grants and the like.
//! Each row is signed, so that someone who can only write to the database cannot give themselves access.

use std::collections::BTreeSet;

use drover_model::access::{ApprovalRule, Grant, Role, Token, User};
use drover_model::host_config::HostConfig;
use drover_model::hosts::JoinToken;
use drover_model::modules::ModuleVersion;
use drover_model::queues::QueueDefinition;
use drover_model::secrets::Secret;
use drover_model::system::{Settings, Webhook};
use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::crons::{CronRecord, CronVersion};
use crate::files::FileRecord;
use crate::releases::{AGENT_ROLLOUTS_ID, AgentRollouts, SHELF_ID, Shelf};
use crate::sql::{Query, query};
use crate::{Reader, Result, Transaction};

pub trait Document: Serialize + DeserializeOwned + Send + Sync {
    const TABLE: &'static str;
    fn id(&self) -> &str;
}

macro_rules! documents {
    ($($name:ty, $table:literal, |$document:pat_param| $id:expr;)*) => {$(
        impl Document for $name {
            const TABLE: &'static str = $table;

            fn id(&self) -> &str {
                let $document = self;
                $id
            }
        }
    )*};
}

pub const KEYS_ID: &str = "keys";
pub const SETTINGS_ID: &str = "settings";

documents! {
    SealedKeys, "settings", |_| KEYS_ID;
    Settings, "settings", |_| SETTINGS_ID;
    Shelf, "settings", |_| SHELF_ID;
    AgentRollouts, "settings", |_| AGENT_ROLLOUTS_ID;
    UserRecord, "users", |record| &record.user.id;
    TokenRecord, "tokens", |record| &record.token.id;
    Role, "roles", |role| &role.name;
    Grant, "grants", |grant| &grant.id;
    ApprovalRule, "approval_rules", |rule| &rule.name;
    JoinTokenRecord, "join_tokens", |record| &record.secret_sha256;
    WebhookRecord, "webhooks", |record| &record.webhook.id;
    DefinitionRecord, "queue_definitions", |record| &record.key;
    DefinitionVersion, "queue_versions", |version| &version.key;
    CronRecord, "crons", |record| &record.id;
    CronVersion, "cron_versions", |version| &version.key;
    ModuleRecord, "modules", |record| &record.name;
    VersionRecord, "module_versions", |record| &record.key;
    FileRecord, "files", |record| &record.file.digest;
    SecretRecord, "secrets", |record| &record.secret.name;
    HostConfig, "host_configs", |config| &config.scope;
}

/// The CA and the signing keys, encrypted under the key file. Read before the store is keyed.
#[derive(Serialize, Deserialize)]
pub struct SealedKeys {
    pub sealed: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UserRecord {
    pub user: User,
    pub password_hash: Option<String>,
    /// The ids of the other users who may know the password, because they set it.
    pub password_known_to: BTreeSet<String>,
    /// The identity provider's issuer and subject.
    pub sso_subject: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TokenRecord {
    pub token: Token,
    pub user_id: String,
    /// A session has none: its JWT is signed.
    pub secret_sha256: Option<String>,
    /// The ids of the users who may hold it: its own, and those who had a hand in making it.
    pub holders: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JoinTokenRecord {
    pub token: JoinToken,
    pub secret_sha256: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WebhookRecord {
    pub webhook: Webhook,
    /// The URL and the signing secret, encrypted under the key file.
    pub sealed: String,
}

/// The latest version of a saved queue. It stays when removed, so that no version's number is used twice.
#[derive(Clone, Serialize, Deserialize)]
pub struct DefinitionRecord {
    /// The name, in lower case.
    pub key: String,
    pub latest: QueueDefinition,
    pub is_removed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DefinitionVersion {
    pub key: String,
    pub definition: QueueDefinition,
}

/// Which versions of a module new jobs run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ModuleRecord {
    pub name: String,
    pub active: Option<String>,
    /// A version, and the target of the hosts that run it instead.
    pub trial: Option<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct VersionRecord {
    pub key: String,
    pub version: ModuleVersion,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SecretRecord {
    pub secret: Secret,
    /// Its value, encrypted under the key file.
    pub sealed: String,
}

/// The id of one version of a saved queue or a cron.
pub fn version_key(key: &str, version: u32) -> String {
    format!("{key} {version}")
}

fn signed_text<D: Document>(id: &str, document: &str) -> String {
    format!("{}\0{id}\0{document}", D::TABLE)
}

impl Reader {
    pub(crate) async fn genuine<D: Document>(&mut self, condition: Query) -> Result<Vec<D>> {
        let (select, key) = (query!(format!("SELECT id, document, mac FROM {}", D::TABLE)), self.key.clone());
        let rows = self.all(select.then(condition), |row| {
            let id: &str = row.get(0)?;
            if hmac::verify(&key, signed_text::<D>(id, &row.lossy_text(1)?).as_bytes(), row.get(2)?).is_err()
            {
                tracing::error!(
                    "ignoring the row {id:?} of `{}`: this scheduler's key did not write it",
                    D::TABLE
                );
                return Ok(None);
            }
            row.json(1).map(Some)
        });
        Ok(rows.await?.into_iter().flatten().collect())
    }

    pub async fn documents<D: Document>(&mut self) -> Result<Vec<D>> {
        self.genuine(query!("ORDER BY id")).await
    }

    pub async fn document<D: Document>(&mut self, id: &str) -> Result<Option<D>> {
        Ok(self.genuine(query!("WHERE id = ?", id)).await?.pop())
    }
}

impl Transaction {
    pub async fn put<D: Document>(&mut self, document: &D) -> Result<()> {
        let upsert = format!(
            "INSERT INTO {} VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET document = excluded.document, mac = excluded.mac",
            D::TABLE
        );
        let text = serde_json::to_string(document).expect("stored types have text keys");
        let mac = hmac::sign(&self.key, signed_text::<D>(document.id(), &text).as_bytes());
        self.1.push((D::TABLE.into(), document.id().into()));
        self.execute(query!(upsert, document.id(), text, mac.as_ref())).await.map(drop)
    }

    pub async fn delete<D: Document>(&mut self, document: &D) -> Result<()> {
        self.1.push((D::TABLE.into(), document.id().into()));
        self.execute(query!(format!("DELETE FROM {} WHERE id = ?", D::TABLE), document.id())).await.map(drop)
    }
}
