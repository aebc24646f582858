//! What a scheduler does in the tree. Each call brings it to what is wanted, so an emptied tree is rebuilt.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::future::try_join_all;
use zookeeper_client::{Acl, AuthId, CreateMode, Permission};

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
                Ok(None) => {
                    // Others may want a chroot beside this one.
                    let open = (!own.contains(&path)).then(|| Acl::new(Permission::CREATE, AuthId::anyone()));
                    self.create(
                        &path,
                        &[],
                        CreateMode::Persistent,
                        &[self.public(), open.into_iter().collect()].concat(),
                    )
                    .await?;
                }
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
        if written.is_none()
            && unless_missing(self.client.get_data(&folder).await)?
                .is_some_and(|(id, _)| id != host.id.as_bytes())
        {
            self.clear_host(&host.name).await?;
        }
        let mut children = unless_missing(self.client.list_children(&folder).await)?.unwrap_or_default();
        let is_new = children.extract_if(.., |child| child == CONFIG).count() == 0 || written.is_none();
        if is_new {
            self.put(&folder, host.id.as_bytes(), CreateMode::Persistent, &self.public()).await?;
        }
        if is_new || written != Some(&host.config.settings) {
            let private =
                [Acl::new(Permission::ALL, self.own_id.clone()), Acl::new(Permission::READ, agent.clone())];
            self.put(&format!("{folder}/{CONFIG}"), &json(&host.config), CreateMode::Persistent, &private)
                .await?;
        }
        let mut is_registered = false;
        if children.iter().any(|child| child == ONLINE) {
            let owner =
                self.client.check_stat(&format!("{folder}/{ONLINE}")).await?.map(|stat| stat.ephemeral_owner);
            is_registered = owner.is_some_and(|owner| owner != 0);
            children.retain(|child| child != ONLINE || owner == Some(0));
        }
        // ZooKeeper cannot limit the right to one name, so a host that makes any other node loses it.
        if !children.is_empty() {
            self.shut_out(&folder, &children).await?;
        } else if is_new {
            // Only now, or the host could make its own `config`.
            self.client
                .set_acl(&folder, &[self.public(), vec![Acl::new(Permission::CREATE, agent)]].concat(), None)
                .await?;
            // A new right fires no watch, and the host may have been refused a moment ago.
            if !is_registered {
                self.client.set_data(&format!("{folder}/{CONFIG}"), &json(&host.config), None).await?;
            }
        }
        Ok(is_registered)
    }

    async fn shut_out(&self, folder: &str, children: &[String]) -> Result<()> {
        unless_missing(self.client.set_acl(folder, &self.public(), None).await)?;
        for child in children {
            self.delete_if_empty(&format!("{folder}/{child}")).await?;
        }
        Ok(())
    }

    /// What a host has nested in nodes of its own, no other credential can delete.
    async fn delete_if_empty(&self, path: &str) -> Result<()> {
        self.delete(path).await.or_else(|error| if error == Error::NotEmpty { Ok(()) } else { Err(error) })
    }

    async fn clear_host(&self, name: &str) -> Result<()> {
        let folder = self.path(&format!("{AGENTS}/{name}"));
        // Its rights go first, or it could make a node after they have been listed.
        self.shut_out(&folder, &[]).await?;
        self.shut_out(
            &folder,
            &unless_missing(self.client.list_children(&folder).await)?.unwrap_or_default(),
        )
        .await?;
        self.delete_if_empty(&folder).await
    }
}
