//! This scheduler's way to the leader. All that uses one ends when it closes, so nothing outlives its epoch.

use std::time::Duration;

use drover_link::Trunk;
use drover_model::{Error, Result};
use tokio::sync::watch;

use super::Cluster;

#[derive(Clone)]
pub struct Way {
    /// `None` if this scheduler leads.
    pub trunk: Option<Trunk>,
    closing: watch::Receiver<()>,
}

/// Closes the way when it is dropped.
pub struct Opened<'a>(
    &'a Cluster,
    #[expect(dead_code, reason = "dropping it wakes the receivers")] watch::Sender<()>,
);

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        self.0.way.send_replace(None);
    }
}

impl Way {
    pub async fn closed(&self) {
        let _ = self.closing.clone().changed().await;
    }

    /// `None` if the way closed first. The work takes no step after that.
    pub async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.closed() => None,
            outcome = work => Some(outcome),
        }
    }
}

impl Cluster {
    pub(super) fn open_way(&self, trunk: Option<Trunk>) -> Opened<'_> {
        let (sender, closing) = watch::channel(());
        self.way.send_replace(Some(Way { trunk, closing }));
        Opened(self, sender)
    }

    /// Waits out a change of leader, but not an outage of the database.
    pub async fn way(&self, patience: Duration) -> Result<Way> {
        let (mut ways, mut sights) = (self.way.subscribe(), self.sight.subscribe());
        let why = tokio::select! {
            biased;
            Ok(way) = ways.wait_for(Option::is_some) => return Ok(way.clone().expect("just checked")),
            Ok(sight) = sights.wait_for(|sight| sight.failure.is_some()) => sight.failure.clone(),
            () = tokio::time::sleep(patience) => None,
        };
        Err(Error::unavailable(why.unwrap_or("this scheduler cannot reach a leader".into())))
    }
}
