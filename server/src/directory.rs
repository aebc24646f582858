//! Users, tokens, grants, rules, webhooks and the stock, held in memory so that a request needs no query to be checked.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use drover_model::access::{ApprovalRule, Grant, Permission, Role, User};
use drover_model::rights::{Allowance, Rights, Rule, built_in_roles};
use drover_model::system::EventKind;
use drover_model::{Error, Result};
use drover_store::directory::News;
use drover_store::documents::{ModuleRecord, SecretRecord, TokenRecord, UserRecord, WebhookRecord};
use drover_store::jobs::Owner;
use drover_store::{Reader, Store, Transaction};
use parking_lot::RwLock;
use rpds::{HashTrieMapSync, RedBlackTreeMapSync};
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

/// Whom a grant is for, by name.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Holder {
    User(String),
    Group(String),
}

impl Holder {
    fn of(grant: &Grant) -> Self {
        grant.user.clone().map_or_else(|| Self::Group(grant.group.clone().unwrap_or_default()), Self::User)
    }
}

/// A copy shares all that it does not change, so a change costs the same however many users there are.
#[derive(Clone, Default)]
pub struct Directory {
    pub version: i64,
    /// Changes with users, grants, rules, modules and secrets, but not with each sign-in.
    pub access_version: i64,
    /// By id.
    pub members: HashTrieMapSync<String, Arc<Member>>,
    /// Names are in lower case.
    member_ids_by_name: HashTrieMapSync<String, String>,
    /// By id, each with its scope.
    pub tokens: HashTrieMapSync<String, (Arc<TokenRecord>, Option<Arc<Allowance>>)>,
    token_ids_by_secret: HashTrieMapSync<String, String>,
    pub roles: Arc<BTreeMap<String, Role>>,
    /// By id.
    pub grants: RedBlackTreeMapSync<String, Grant>,
    /// By the grant's id. A grant whose role is gone has none.
    allowances: HashTrieMapSync<Holder, BTreeMap<String, Arc<Allowance>>>,
    pub rules: Arc<[Rule]>,
    pub webhooks: Arc<[WebhookRecord]>,
    pub stock: Stock,
}

impl Directory {
    pub async fn load(reader: &mut Reader) -> Result<Self> {
        // Read first: if a change lands while the rest is read, this copy looks stale and is read again.
        let version = reader.directory_version().await?;
        Self { version, ..Self::default() }.with(reader.everything()).await
    }

    async fn after(&self, mut news: News<'_>, version: i64) -> Result<Self> {
        // A role may be part of any grant, and a copy that lacks the built-in ones has read nothing yet.
        match news.has::<Role>() || self.roles.is_empty() {
            true => Self { version, ..Self::default() }.with(news.reader().everything()).await,
            false => Self { version, ..self.clone() }.with(news).await,
        }
    }

    async fn caught_up(&self, reader: &mut Reader, version: i64) -> Result<Self> {
        self.after(reader.news_between(self.version, version).await?, version).await
    }

    async fn with(mut self, mut news: News<'_>) -> Result<Self> {
        if news.has::<Role>() {
            let roles = news.reader().documents::<Role>().await?.into_iter().chain(built_in_roles());
            self.roles = Arc::new(roles.map(|role| (role.name.clone(), role)).collect());
        }
        let holders = self.take_grants(news.of().await?)?;
        self.take_users(news.of().await?, &holders);
        self.take_tokens(news.of().await?)?;
        if news.has::<ApprovalRule>() {
            self.rules =
                news.reader().documents().await?.into_iter().map(Rule::new).collect::<Result<_>>()?;
        }
        if news.has::<WebhookRecord>() {
            self.webhooks = news.reader().documents().await?.into();
        }
        self.stock.take(&mut news).await?;
        if news.has::<UserRecord>()
            || news.has::<Grant>()
            || news.has::<ApprovalRule>()
            || news.has::<ModuleRecord>()
            || news.has::<SecretRecord>()
        {
            self.access_version = self.version;
        }
        Ok(self)
    }

    /// Returns whose grants have changed.
    fn take_grants(&mut self, (ids, grants): (Vec<String>, Vec<Grant>)) -> Result<HashSet<Holder>> {
        let mut holders = HashSet::new();
        for id in ids {
            let Some(holder) = self.grants.get(&id).map(Holder::of) else { continue };
            self.grants.remove_mut(&id);
            if let Some(theirs) = self.allowances.get_mut(&holder) {
                theirs.remove(&id);
                theirs.is_empty().then(|| self.allowances.remove_mut(&holder));
            }
            holders.insert(holder);
        }
        for grant in grants {
            let holder = Holder::of(&grant);
            if let Some(role) = self.roles.get(&grant.role) {
                if !self.allowances.contains_key(&holder) {
                    self.allowances.insert_mut(holder.clone(), BTreeMap::new());
                }
                let theirs = self.allowances.get_mut(&holder).expect("it is there by now");
                theirs.insert(grant.id.clone(), Allowance::of_grant(&grant, role)?.into());
            }
            self.grants.insert_mut(grant.id.clone(), grant);
            holders.insert(holder);
        }
        Ok(holders)
    }

    fn take_users(&mut self, (ids, mut records): (Vec<String>, Vec<UserRecord>), holders: &HashSet<Holder>) {
        for id in ids {
            if let Some(member) = self.members.get(&id) {
                self.member_ids_by_name.remove_mut(&member.user().name.to_ascii_lowercase());
                self.members.remove_mut(&id);
            }
        }
        for holder in holders {
            let record = |member: &Arc<Member>| member.record.clone();
            match holder {
                Holder::User(name) => records.extend(self.find(name).map(record)),
                Holder::Group(name) => records.extend(
                    self.members.values().filter(|member| member.user().groups.contains(name)).map(record),
                ),
            }
        }
        for record in records {
            let User { id, name, groups, .. } = record.user.clone();
            let holders = groups.into_iter().map(Holder::Group).chain([Holder::User(name.clone())]);
            let theirs: BTreeMap<_, _> =
                holders.filter_map(|holder| self.allowances.get(&holder)).flatten().collect();
            let (grants, allowances) = theirs
                .into_iter()
                .map(|(id, allowance)| (self.grants[id].clone(), allowance.clone()))
                .unzip();
            self.member_ids_by_name.insert_mut(name.to_ascii_lowercase(), id.clone());
            self.members.insert_mut(id, Member { record, grants, allowances }.into());
        }
    }

    fn take_tokens(&mut self, (ids, records): (Vec<String>, Vec<TokenRecord>)) -> Result<()> {
        for id in ids {
            if let Some(secret) = self.tokens.get(&id).and_then(|(record, _)| record.secret_sha256.as_ref()) {
                self.token_ids_by_secret.remove_mut(secret);
            }
            self.tokens.remove_mut(&id);
        }
        for record in records {
            let scope = record.token.scope.as_ref().map(Allowance::of_scope).transpose()?.map(Arc::new);
            if let Some(secret) = &record.secret_sha256 {
                self.token_ids_by_secret.insert_mut(secret.clone(), record.token.id.clone());
            }
            self.tokens.insert_mut(record.token.id.clone(), (record.into(), scope));
        }
        Ok(())
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.get(self.member_ids_by_name.get(&name.to_ascii_lowercase())?)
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

    pub async fn reload(&self, store: &Store) -> Result<()> {
        let _alone = self.changing.lock().await;
        let fresh = Directory::load(&mut store.read().await?).await?;
        *self.current.write() = fresh.into();
        Ok(())
    }

    /// Picks up a change that another process made.
    pub async fn refresh(&self, store: &Store) -> Result<()> {
        let _alone = self.changing.lock().await;
        let mut reader = store.read().await?;
        let (current, version) = (self.current(), reader.directory_version().await?);
        if version != current.version {
            let fresh = current.caught_up(&mut reader, version).await?;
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
        let version = transaction.advance_directory().await?;
        if version != before.version {
            before = before.caught_up(&mut transaction, version).await?.into();
        }
        Ok(Change { before, transaction, _alone: alone })
    }
}

impl Change<'_> {
    /// Takes effect at once, on every scheduler.
    pub async fn commit(mut self, app: &Parts, entry: Entry) -> Result<()> {
        let version = self.before.version + 1;
        let news = self.transaction.log_news(version).await?;
        let may_cost_rights = news.has::<UserRecord>() || news.has::<Grant>() || news.has::<Role>();
        let after = self.before.after(news, version).await?;
        if may_cost_rights && !after.has_admin() && self.before.has_admin() {
            return Err(Error::conflict("this would leave nobody who can manage access"));
        }
        app.commit(self.transaction, entry).await?;
        *app.directory.current.write() = after.into();
        drop(self._alone);
        app.cluster.announce(version).await;
        app.events.hint(EventKind::Config);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use drover_model::access::Token;
    use drover_store::Location;
    use drover_store::documents::Document;
    use serde_json::{Value, json};

    use super::*;

    fn shown(directory: &Directory) -> Value {
        let member = |name: &str| {
            directory.find(name).map(|member| json!([member.record, member.grants, member.allowances.len()]))
        };
        let token = |secret: &str| directory.token_by_secret(secret).map(|record| json!(record));
        let sizes = [directory.members.size(), directory.tokens.size(), directory.allowances.size()];
        let (members, tokens) = (["u0", "U1", "u2"].map(member), ["0", "1", "2"].map(token));
        json!([members, tokens, sizes, directory.grants.keys().collect::<Vec<_>>()])
    }

    async fn change(transaction: &mut Transaction, is_removal: bool, document: impl Document) {
        if is_removal { transaction.delete(&document).await } else { transaction.put(&document).await }
            .unwrap();
    }

    #[tokio::test]
    async fn taking_changes_comes_to_the_same_as_reading_everything() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(9));
        let store = Store::open(&Location::Sqlite(folder.path().join("db"))).await.unwrap();
        let mut directory = Directory::load(&mut store.read().await.unwrap()).await.unwrap();
        let mut follower = directory.clone();
        for version in 1..300 {
            let mut transaction = store.begin().await.unwrap();
            for _ in 0..random.usize(1..4) {
                let (is_removal, [one, other]) =
                    (random.u8(..4) == 0, [(); 2].map(|()| random.u8(..3).to_string()));
                match random.u8(..8) {
                    0 => {
                        change(
                            &mut transaction,
                            is_removal,
                            Role { name: "own".into(), ..Default::default() },
                        )
                        .await
                    }
                    1 | 2 => {
                        let user = User {
                            id: one.clone(),
                            name: format!("u{one}"),
                            groups: [other].into(),
                            ..Default::default()
                        };
                        change(&mut transaction, is_removal, UserRecord { user, ..Default::default() }).await
                    }
                    3 => {
                        let (token, secret_sha256) =
                            (Token { id: one.clone(), ..Default::default() }, Some(crate::keys::sha256(one)));
                        change(
                            &mut transaction,
                            is_removal,
                            TokenRecord { token, secret_sha256, user_id: other, ..Default::default() },
                        )
                        .await
                    }
                    kind => {
                        let (user, group) =
                            if kind < 6 { (Some(format!("u{other}")), None) } else { (None, Some(other)) };
                        let (id, role) =
                            (random.u8(..6).to_string(), random.choice(["viewer", "own"]).unwrap().into());
                        change(
                            &mut transaction,
                            is_removal,
                            Grant { id, user, group, role, ..Default::default() },
                        )
                        .await
                    }
                }
            }
            let (before, news) = (shown(&directory), transaction.log_news(version).await.unwrap());
            let after = directory.after(news, version).await.unwrap();
            assert_eq!(shown(&after), shown(&Directory::load(&mut transaction).await.unwrap()));
            assert_eq!(shown(&directory), before, "the copy that others hold is as it was");
            transaction.commit().await.unwrap();
            directory = after;
            if random.u8(..3) == 0 {
                follower = follower.caught_up(&mut store.read().await.unwrap(), version).await.unwrap();
                assert_eq!(shown(&follower), shown(&directory));
            }
        }
    }
}
