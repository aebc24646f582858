//! Users, tokens, grants, rules, webhooks and the stock, held in memory so that a request needs no query to be checked.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use drover_model::access::{ApprovalRule, Grant, Permission, Role, User};
use drover_model::rights::{Allowance, Rights, Rule, built_in_roles};
use drover_model::system::EventKind;
use drover_model::{Error, Result};
use drover_store::documents::{TokenRecord, UserRecord, WebhookRecord};
use drover_store::files::FileRecord;
use drover_store::jobs::Owner;
use drover_store::{Reader, Store, Transaction};
use parking_lot::RwLock;
use tokio::sync::{Mutex, MutexGuard};

use crate::app::Parts;
use crate::audit::Entry;
use crate::stock::Stock;

pub struct Member {
    pub record: UserRecord,
    /// The user's own and their groups'.
    pub grants: Vec<Grant>,
    pub allowances: Vec<Arc<Allowance>>,
}

impl Member {
    pub fn user(&self) -> &User {
        &self.record.user
    }
}

#[derive(Default)]
pub struct Directory {
    pub version: i64,
    /// Changes with users, grants, rules, modules and secrets, but not with each sign-in.
    pub access_digest: String,
    /// By id.
    pub members: HashMap<String, Arc<Member>>,
    /// By id, each with its scope.
    pub tokens: HashMap<String, (Arc<TokenRecord>, Option<Arc<Allowance>>)>,
    token_ids_by_secret: HashMap<String, String>,
    pub roles: BTreeMap<String, Role>,
    pub grants: Vec<Grant>,
    pub rules: Vec<Rule>,
    pub webhooks: Vec<WebhookRecord>,
    pub stock: Stock,
}

impl Directory {
    pub async fn load(reader: &mut Reader) -> Result<Self> {
        let mut directory = Self::load_bounded(reader).await?;
        directory.add(reader.documents().await?, reader.documents().await?)?;
        Ok(directory)
    }

    /// This one with a transaction's changes. Tokens and files come with each sign-in and upload, so only
    /// those that it has changed are read again.
    async fn after(&self, transaction: &mut Transaction) -> Result<Self> {
        let mut after = Self::load_bounded(transaction).await?;
        (after.tokens, after.token_ids_by_secret, after.stock.files) =
            (self.tokens.clone(), self.token_ids_by_secret.clone(), self.stock.files.clone());
        let ((token_ids, tokens), (digests, files)) =
            (transaction.changes().await?, transaction.changes().await?);
        for (record, _) in token_ids.iter().filter_map(|id| after.tokens.remove(id)) {
            record.secret_sha256.iter().for_each(|secret| _ = after.token_ids_by_secret.remove(secret));
        }
        digests.iter().for_each(|digest| _ = after.stock.files.remove(digest));
        after.add(tokens, files).map(|()| after)
    }

    fn add(&mut self, tokens: Vec<TokenRecord>, files: Vec<FileRecord>) -> Result<()> {
        for record in tokens {
            let scope = record.token.scope.as_ref().map(Allowance::of_scope).transpose()?.map(Arc::new);
            self.token_ids_by_secret
                .extend(record.secret_sha256.clone().map(|secret| (secret, record.token.id.clone())));
            self.tokens.insert(record.token.id.clone(), (record.into(), scope));
        }
        self.stock.files.extend(files.into_iter().map(|record| (record.file.digest.clone(), record.into())));
        Ok(())
    }

    /// All but tokens and files.
    async fn load_bounded(reader: &mut Reader) -> Result<Self> {
        // Read first: if a change lands while the rest is read, this copy looks stale and is read again.
        let mut directory = Self { version: reader.directory_version().await?, ..Self::default() };
        let roles = reader.documents::<Role>().await?.into_iter().chain(built_in_roles());
        directory.roles = roles.map(|role| (role.name.clone(), role)).collect();
        directory.grants = reader.documents().await?;
        let (mut of_users, mut of_groups) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (order, grant) in directory.grants.iter().enumerate() {
            if let Some(role) = directory.roles.get(&grant.role) {
                let holders =
                    grant.user.as_ref().map_or(&mut of_groups, |user| of_users.entry(user).or_default());
                holders.push((order, grant, Arc::new(Allowance::of_grant(grant, role)?)));
            }
        }
        for record in reader.documents::<UserRecord>().await? {
            let User { name, groups, id, .. } = &record.user;
            let shared = of_groups
                .iter()
                .filter(|(_, grant, _)| grant.group.as_ref().is_some_and(|group| groups.contains(group)));
            let mut theirs: Vec<_> = of_users.get(name).into_iter().flatten().chain(shared).collect();
            theirs.sort_by_key(|(order, ..)| order);
            let (grants, allowances) =
                theirs.into_iter().map(|(_, grant, allowance)| ((*grant).clone(), allowance.clone())).unzip();
            directory.members.insert(id.clone(), Member { record, grants, allowances }.into());
        }
        directory.rules =
            reader.documents::<ApprovalRule>().await?.into_iter().map(Rule::new).collect::<Result<_>>()?;
        directory.webhooks = reader.documents().await?;
        directory.stock = Stock::load(reader).await?;
        let users: BTreeMap<_, _> =
            directory.members.iter().map(|(id, member)| (id, member.user())).collect();
        let rules: Vec<_> = directory.rules.iter().map(|rule| &rule.rule).collect();
        directory.access_digest = crate::keys::sha256(
            serde_json::json!([users, directory.roles, directory.grants, rules, directory.stock.for_crons()])
                .to_string(),
        );
        Ok(directory)
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.values().find(|member| member.user().name.eq_ignore_ascii_case(name))
    }

    pub fn member(&self, name: &str) -> Result<&Arc<Member>> {
        self.find(name).ok_or_else(|| Error::not_found(format!("there is no user {name:?}")))
    }

    pub fn token_by_secret(&self, secret: &str) -> Option<&Arc<TokenRecord>> {
        Some(&self.tokens.get(self.token_ids_by_secret.get(&crate::keys::sha256(secret))?)?.0)
    }

    pub fn all_tokens(&self) -> impl Iterator<Item = &TokenRecord> {
        self.tokens.values().map(|(record, _)| &**record)
    }

    /// What the owner of earlier work may do now.
    pub fn rights_of(&self, owner: &Owner) -> Rights {
        let is_revoked = owner.token_id.as_ref().is_some_and(|id| !self.tokens.contains_key(id));
        let member = self.members.get(&owner.user_id).filter(|member| !member.user().disabled && !is_revoked);
        match (member, owner.scope.as_ref().map(Allowance::of_scope).transpose()) {
            (Some(member), Ok(scope)) => {
                Rights { grants: member.allowances.clone(), scope: scope.map(Arc::new) }
            }
            _ => Rights::default(),
        }
    }

    fn has_admin(&self) -> bool {
        let rights = |member: &Member| Rights { grants: member.allowances.clone(), scope: None };
        self.members
            .values()
            .any(|member| !member.user().disabled && rights(member).has_everywhere(Permission::ManageAccess))
    }
}

#[derive(Default)]
pub struct SharedDirectory {
    current: RwLock<Arc<Directory>>,
    changing: Mutex<()>,
}

/// A change of the directory. `before` is how it stands, and cannot change under this.
pub struct Change<'a> {
    pub before: Arc<Directory>,
    pub transaction: Transaction,
    _alone: MutexGuard<'a, ()>,
}

impl SharedDirectory {
    pub fn current(&self) -> Arc<Directory> {
        self.current.read().clone()
    }

    pub async fn catch_up(&self, store: &Store, version: i64) -> Result<()> {
        if self.current.read().version < version { self.refresh(store).await } else { Ok(()) }
    }

    /// Picks up a change that another process made.
    pub async fn refresh(&self, store: &Store) -> Result<()> {
        let _alone = self.changing.lock().await;
        let mut reader = store.read().await?;
        if reader.directory_version().await? != self.current().version {
            let fresh = Directory::load(&mut reader).await?;
            *self.current.write() = fresh.into();
        }
        Ok(())
    }
}

impl Parts {
    pub async fn change_directory(&self) -> Result<Change<'_>> {
        let alone = self.directory.changing.lock().await;
        let mut transaction = self.store.begin().await?;
        let mut before = self.directory();
        if transaction.advance_directory().await? != before.version {
            before = Directory::load(&mut transaction).await?.into();
        }
        Ok(Change { before, transaction, _alone: alone })
    }
}

impl Change<'_> {
    /// Takes effect at once, on every scheduler.
    pub async fn commit(mut self, app: &Parts, entry: Entry) -> Result<()> {
        let after = self.before.after(&mut self.transaction).await?;
        if self.before.has_admin() && !after.has_admin() {
            return Err(Error::conflict("this would leave nobody who can manage access"));
        }
        app.commit(self.transaction, entry).await?;
        let version = after.version;
        *app.directory.current.write() = after.into();
        drop(self._alone);
        app.cluster.announce(version).await;
        app.events.hint(EventKind::Config);
        Ok(())
    }
}
