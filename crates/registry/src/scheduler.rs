//! What a scheduler does in the tree. Each call brings it to what is wanted, so an emptied tree is rebuilt.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::future::try_join_all;
use zookeeper_client::{Acl, CreateMode, Permission};

use crate::session::{digest_id, unless_missing};
use crate::{
    AGENTS, CONFIG, ConfigNode, ELECTION, Error, MODULES, ONLINE, Result, SCHEDULERS, SchedulerNode, Session,
    Watch, json,
};

const HOSTS_AT_ONCE: usize = 200;

/// What the tree should have for one host.
pub struct HostNodes {
    pub id: String,
    pub name: String,
    pub credential: String,
    pub config: ConfigNode,
}

/// The settings that have been written, by host id.
#[derive(Default)]
pub struct Published(HashMap<String, serde_json::Value>);

impl Session {
    /// Makes the chroot and the folders. Those of Drover are closed to others, whoever made them.
    pub async fn lay_out(&self) -> Result<()> {
        let ancestors = self.root.match_indices('/').skip(1).map(|(at, _)| self.root[..at].to_owned());
        let own = ["", SCHEDULERS, ELECTION, AGENTS, MODULES].map(|folder| self.path(folder));
        for path in ancestors.chain(own.clone()) {
            match unless_missing(self.client.list_children(&path).await) {
                Ok(None) => _ = self.create(&path, &[], CreateMode::Persistent, &self.public()).await?,
                Ok(Some(_)) if own.contains(&path) => {
                    _ = self.client.set_acl(&path, &self.public(), None).await?
                }
                Ok(Some(_)) | Err(Error::NoAuth) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// With no `node`, it is withdrawn. Returns the ids of all that are registered.
    pub async fn register_scheduler(
        &self,
        id: &str,
        node: Option<&SchedulerNode>,
        watch: &mut Watch,
    ) -> Result<Vec<String>> {
        let (folder, path) = (self.path(SCHEDULERS), self.path(&format!("{SCHEDULERS}/{id}")));
        match node {
            Some(node) => self.put(&path, &json(node), CreateMode::Ephemeral, &self.public()).await?,
            None if self.client.check_stat(&path).await?.is_some() => self.delete(&path).await?,
            None => {}
        }
        self.watch_children(&folder, watch).await
    }

    /// Stands in the election, and returns the candidates' ids from the first. A leader sends those who are
    /// ahead of it to the back, so that the first is always the one that holds the epoch.
    pub async fn stand(&self, id: &str, is_leader: bool, watch: &mut Watch) -> Result<Vec<String>> {
        let folder = self.path(ELECTION);
        let mut nodes = self.watch_children(&folder, watch).await?;
        let parts =
            |node: &String| node.rsplit_once('-').map(|(id, number)| (number.to_owned(), id.to_owned()));
        nodes.sort_by_key(parts);
        let line: Vec<String> = nodes.iter().map(|node| parts(node).unwrap_or_default().1).collect();
        match line.iter().position(|candidate| candidate == id) {
            None => {
                _ = self
                    .create(
                        &format!("{folder}/{id}-"),
                        id.as_bytes(),
                        CreateMode::EphemeralSequential,
                        &self.public(),
                    )
                    .await?
            }
            Some(place) if is_leader => {
                for ahead in &nodes[..place] {
                    self.delete(&format!("{folder}/{ahead}")).await?;
                }
            }
            Some(_) => {}
        }
        Ok(line)
    }

    /// By name.
    pub async fn publish_modules(&self, modules: &BTreeMap<String, serde_json::Value>) -> Result<()> {
        let folder = self.path(MODULES);
        for gone in
            self.client.list_children(&folder).await?.iter().filter(|name| !modules.contains_key(*name))
        {
            self.delete(&format!("{folder}/{gone}")).await?;
        }
        for (name, node) in modules {
            self.put(&format!("{folder}/{name}"), &json(node), CreateMode::Persistent, &self.public())
                .await?;
        }
        Ok(())
    }

    /// Returns whether each host, in their order, has registered.
    pub async fn publish_hosts(&self, hosts: &[HostNodes], published: &mut Published) -> Result<Vec<bool>> {
        let (names, mut registered) =
            (hosts.iter().map(|host| &host.name).collect::<HashSet<_>>(), Vec::new());
        for gone in
            self.client.list_children(&self.path(AGENTS)).await?.iter().filter(|name| !names.contains(name))
        {
            self.clear_host(gone).await?;
        }
        let before = std::mem::take(&mut published.0);
        for some in hosts.chunks(HOSTS_AT_ONCE) {
            registered.extend(
                try_join_all(some.iter().map(|host| self.publish_host(host, before.get(&host.id)))).await?,
            );
        }
        published.0 = hosts.iter().map(|host| (host.id.clone(), host.config.settings.clone())).collect();
        Ok(registered)
    }

    async fn publish_host(&self, host: &HostNodes, written: Option<&serde_json::Value>) -> Result<bool> {
        let (folder, agent) = (self.path(&format!("{AGENTS}/{}", host.name)), digest_id(&host.credential));
        let shared = [self.public(), vec![Acl::new(Permission::CREATE, agent.clone())]].concat();
        if written.is_none()
            && unless_missing(self.client.get_data(&folder).await)?
                .is_some_and(|(id, _)| id != host.id.as_bytes())
        {
            self.clear_host(&host.name).await?;
            if unless_missing(self.client.set_acl(&folder, &shared, None).await)?.is_some() {
                self.client.set_data(&folder, host.id.as_bytes(), None).await?;
            }
        }
        let children = unless_missing(self.client.list_children(&folder).await)?;
        if children.is_none() {
            self.create(&folder, host.id.as_bytes(), CreateMode::Persistent, &shared).await?;
        }
        let has = |node: &str| children.iter().flatten().any(|child| child == node);
        if !has(CONFIG) || written != Some(&host.config.settings) {
            let private = [Acl::new(Permission::ALL, self.own_id.clone()), Acl::new(Permission::READ, agent)];
            match self
                .put(&format!("{folder}/{CONFIG}"), &json(&host.config), CreateMode::Persistent, &private)
                .await
            {
                // The host has made the node itself, which harms no other.
                Err(Error::NoAuth) => {}
                outcome => outcome?,
            }
        }
        Ok(has(ONLINE))
    }

    /// Takes the host's rights away first. What it has nested in nodes of its own cannot be deleted, and stays.
    async fn clear_host(&self, name: &str) -> Result<()> {
        let folder = self.path(&format!("{AGENTS}/{name}"));
        unless_missing(self.client.set_acl(&folder, &self.public(), None).await)?;
        let children = unless_missing(self.client.list_children(&folder).await)?.unwrap_or_default();
        for path in children.iter().map(|child| format!("{folder}/{child}")).chain([folder.clone()]) {
            match self.delete(&path).await {
                Err(Error::NotEmpty) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
