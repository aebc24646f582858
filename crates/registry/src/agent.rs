//! What an agent does in the tree.

use zookeeper_client::CreateMode;

use crate::session::unless_missing;
use crate::{
    AGENTS, CONFIG, ConfigNode, Error, ONLINE, Result, SCHEDULERS, SchedulerNode, Session, Watch, json,
};

/// A bound on what a tree that has been tampered with can make an agent read.
const MAX_SCHEDULERS: usize = 100;

impl Session {
    /// Registers the host if its nodes are there, and returns the version of its settings.
    /// The node of an earlier session stays until that expires, which fires the watch.
    pub async fn register_host(&self, name: &str, version: &str, watch: &mut Watch) -> Result<Option<i64>> {
        let [config, online] = [CONFIG, ONLINE].map(|node| self.path(&format!("{AGENTS}/{name}/{node}")));
        if !self.watch_node(&config, watch).await? {
            return Ok(None);
        }
        let registered = async {
            if !self.watch_node(&online, watch).await? {
                let data = json(&serde_json::json!({"version": version}));
                self.create(&online, &data, CreateMode::Ephemeral, &self.public()).await?;
            }
            self.client.get_data(&config).await
        };
        match registered.await {
            // The nodes are on their way out, or still those of an earlier host of this name.
            Err(Error::NoNode | Error::NoAuth) => Ok(None),
            outcome => Ok(serde_json::from_slice::<ConfigNode>(&outcome?.0).ok().map(|node| node.version)),
        }
    }

    /// The addresses of the schedulers that take agents.
    pub async fn schedulers(&self, watch: &mut Watch) -> Result<Vec<String>> {
        let (folder, mut addresses) = (self.path(SCHEDULERS), Vec::new());
        for id in self.watch_children(&folder, watch).await?.iter().take(MAX_SCHEDULERS) {
            let node = unless_missing(self.client.get_data(&format!("{folder}/{id}")).await)?;
            let node = node.and_then(|(data, _)| serde_json::from_slice::<SchedulerNode>(&data).ok());
            addresses.extend(node.map(|node| node.address));
        }
        Ok(addresses)
    }
}
