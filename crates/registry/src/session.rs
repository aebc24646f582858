//! One session with ZooKeeper, and the few ways in which Drover reads and writes nodes.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::select_all;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use zookeeper_client::{
    Acl, Acls, AuthId, Client, CreateMode, OneshotWatcher, Permission, SessionState, TlsOptions,
};

use crate::{Error, Result};

#[derive(Clone, PartialEq)]
pub struct Access {
    /// `HOST:PORT,…`, and then a chroot if there is one.
    pub servers: String,
    /// `USER:PASSWORD`, for the digest scheme.
    pub credential: String,
    pub tls: Option<Tls>,
}

#[derive(Clone, PartialEq)]
pub struct Tls {
    /// PEM.
    pub ca: String,
    /// DER, as is the PKCS #8 key.
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// It cannot be used again once it has expired.
pub struct Session {
    pub(crate) client: Client,
    /// The chroot, and then `/drover`.
    pub(crate) root: String,
    pub(crate) own_id: AuthId,
}

/// Watches that fire once. The library does not restore persistent ones after a reconnection.
#[derive(Default)]
pub struct Watch(pub(crate) Vec<OneshotWatcher>);

/// The servers, and the chroot with no slash at its end.
pub fn split_chroot(servers: &str) -> (&str, &str) {
    let (hosts, chroot) = servers.split_at(servers.find('/').unwrap_or(servers.len()));
    (hosts, chroot.trim_end_matches('/'))
}

/// What an ACL calls the holder of this credential.
pub(crate) fn digest_id(credential: &str) -> AuthId {
    let user = credential.split(':').next().unwrap_or_default();
    let hash = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, credential.as_bytes()));
    AuthId::new("digest", &format!("{user}:{hash}"))
}

pub(crate) fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::NoNode) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Tls {
    fn options(&self) -> Result<TlsOptions> {
        let pem = |label: &str, der: &[u8]| pem::encode(&pem::Pem::new(label, der));
        TlsOptions::new()
            .with_pem_ca(&self.ca)?
            .with_pem_identity(&pem("CERTIFICATE", &self.certificate), &pem("PRIVATE KEY", &self.key))
    }

    pub fn check(&self) -> Result<()> {
        self.options().map(drop)
    }
}

impl Session {
    /// Tries each server once.
    pub async fn open(access: &Access, timeout: Duration) -> Result<Self> {
        let (hosts, chroot) = split_chroot(&access.servers);
        let connector = Client::connector()
            .with_session_timeout(timeout)
            .with_auth("digest", access.credential.as_bytes())
            .with_fail_eagerly();
        let client = match &access.tls {
            Some(tls) => connector.with_tls(tls.options()?).secure_connect(hosts).await?,
            None => connector.connect(hosts).await?,
        };
        Ok(Self { client, root: format!("{chroot}/drover"), own_id: digest_id(&access.credential) })
    }

    /// Ends the session, and with it its ephemeral nodes.
    pub async fn close(self) {
        let mut states = self.client.state_watcher();
        drop(self);
        while states.state() == SessionState::SyncConnected {
            states.changed().await;
        }
    }

    pub fn has_ended(&self) -> bool {
        self.client.state().is_terminated()
    }

    pub fn is_connected(&self) -> bool {
        self.client.state() == SessionState::SyncConnected
    }

    pub(crate) fn path(&self, below_root: &str) -> String {
        format!("{}{below_root}", self.root)
    }

    /// Anyone may read it, and only the holder of this session's credential may change it.
    pub(crate) fn public(&self) -> Vec<Acl> {
        vec![Acl::new(Permission::ALL, self.own_id.clone()), Acl::new(Permission::READ, AuthId::anyone())]
    }

    /// Returns whether it is new.
    pub(crate) async fn create(
        &self,
        path: &str,
        data: &[u8],
        mode: CreateMode,
        acls: &[Acl],
    ) -> Result<bool> {
        match self.client.create(path, data, &mode.with_acls(Acls::new(acls))).await {
            Err(Error::NodeExists) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Makes the node, or gives it this data.
    pub(crate) async fn put(&self, path: &str, data: &[u8], mode: CreateMode, acls: &[Acl]) -> Result<()> {
        match unless_missing(self.client.get_data(path).await)? {
            None => self.create(path, data, mode, acls).await.map(drop),
            Some((known, _)) if known == data => Ok(()),
            Some(_) => self.client.set_data(path, data, None).await.map(drop),
        }
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        unless_missing(self.client.delete(path, None).await).map(drop)
    }

    /// Whether it exists. Any change of it then fires the watch.
    pub(crate) async fn watch_node(&self, path: &str, watch: &mut Watch) -> Result<bool> {
        let (stat, watcher) = self.client.check_and_watch_stat(path).await?;
        watch.0.push(watcher);
        Ok(stat.is_some())
    }

    pub(crate) async fn watch_children(&self, path: &str, watch: &mut Watch) -> Result<Vec<String>> {
        loop {
            if let Some((names, watcher)) = unless_missing(self.client.list_and_watch_children(path).await)? {
                watch.0.push(watcher);
                return Ok(names);
            }
            if !self.watch_node(path, watch).await? {
                return Ok(Vec::new());
            }
        }
    }

    /// Returns at a change, and when the connection comes or goes: read all of it again then.
    pub async fn changed(&self, Watch(watchers): Watch) {
        let mut states = self.client.state_watcher();
        if states.state() == SessionState::SyncConnected && !watchers.is_empty() {
            let fired = select_all(watchers.into_iter().map(|watcher| Box::pin(watcher.changed())));
            futures_util::future::select(fired, Box::pin(states.changed())).await;
        }
    }
}
