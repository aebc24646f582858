//! This host in ZooKeeper. The agent works without it.

use std::convert::Infallible;
use std::time::Duration;

use drover_link::Backoff;
use drover_registry::{Access, Session, Watch};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// As long as a link may be silent, so that the two agree on when a host has gone.
const SESSION_TIMEOUT: Duration = Duration::from_secs(12);
const LEAVING_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Found {
    pub schedulers: Vec<String>,
    pub config_version: Option<i64>,
}

/// Dropping it ends the session.
pub struct Registration {
    pub access: Access,
    found: watch::Receiver<Found>,
    task: JoinHandle<()>,
}

impl Registration {
    pub fn start(access: Access, host_name: String) -> Self {
        let (sender, found) = watch::channel(Found::default());
        Self { task: tokio::spawn(keep(access.clone(), host_name, sender)), access, found }
    }

    pub fn found(&self) -> Found {
        self.found.borrow().clone()
    }

    /// So that the node goes at once, and not only when the session times out.
    pub async fn end(self) {
        drop(self.found);
        let _ = timeout(LEAVING_TIME, self.task).await;
    }
}

async fn keep(access: Access, host_name: String, found: watch::Sender<Found>) {
    let (mut session, mut backoff, mut has_complained) = (None::<Session>, Backoff::default(), false);
    let keeping = async {
        loop {
            let attempt = async {
                let session = match session.take().filter(|session| !session.has_ended()) {
                    Some(kept) => session.insert(kept),
                    None => session.insert(Session::open(&access, SESSION_TIMEOUT).await?),
                };
                loop {
                    let mut watch = Watch::default();
                    let config_version =
                        session.register_host(&host_name, crate::VERSION, &mut watch).await?;
                    found.send_replace(Found {
                        schedulers: session.schedulers(&mut watch).await?,
                        config_version,
                    });
                    (backoff, has_complained) = (Backoff::default(), false);
                    session.changed(watch).await;
                }
            };
            let Err::<Infallible, drover_registry::Error>(error) = attempt.await;
            if !std::mem::replace(&mut has_complained, true) {
                tracing::warn!("cannot use ZooKeeper: {error}; trying again");
            }
            sleep(backoff.next_pause()).await;
        }
    };
    tokio::select! {
        () = keeping => {}
        () = found.closed() => {}
    }
    if let Some(session) = session {
        session.close().await;
    }
}
