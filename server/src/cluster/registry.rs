//! This scheduler in ZooKeeper and, if it leads, the hosts and modules too.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, ensure};
use drover_registry::{
    Access, ConfigNode, Error, HostNodes, Published, SchedulerNode, Session, Tls, Watch, split_chroot,
};
use drover_schema::RegistryAccess;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::own_status;
use crate::app::App;
use crate::keys::Keys;
use crate::options::ClusterOptions;
use crate::workshop::first_missing_runtime;

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Hosts are looked at less often in a fleet so large that this is more than the interval.
const TIME_PER_HOST: Duration = Duration::from_millis(1);

/// What this scheduler has last seen of the tree.
#[derive(Default)]
pub struct TreeView {
    /// Ids. `None` while ZooKeeper cannot be used.
    pub schedulers: Option<Vec<String>>,
    pub line: Vec<String>,
    pub mismatched_hosts: Option<u32>,
    pub problem: Option<String>,
}

/// `None` if the scheduler is standalone.
pub fn access(options: &ClusterOptions, keys: &Keys) -> anyhow::Result<Option<Access>> {
    let Some(servers) = options.servers() else { return Ok(None) };
    let (hosts, chroot) = split_chroot(&servers);
    let is_server = |text: &str| {
        url::Url::parse(&format!("zookeeper://{text}"))
            .is_ok_and(|url| url.has_host() && url.port() != Some(0))
    };
    ensure!(
        hosts.split(',').all(is_server)
            && chroot.split('/').skip(1).all(|name| !["", ".", ".."].contains(&name) && !name.contains(',')),
        "--zookeeper takes HOST:PORT,HOST:PORT,… and then an optional /CHROOT, not `{servers}`"
    );
    let read_tls = |path: &std::path::PathBuf| {
        let tls = drover_startup::files::read_pem(path).map(|ca| Tls {
            ca,
            certificate: keys.peer.certificate.clone(),
            key: keys.peer.key.clone(),
        });
        let checked = tls.and_then(|tls| Ok(tls.check().map(|()| tls)?));
        checked.with_context(|| format!("in {}", path.display()))
    };
    let tls = options.zookeeper_ca.as_ref().map(read_tls).transpose()?;
    Ok(Some(Access { servers, credential: credential(keys, "scheduler"), tls }))
}

/// Derived, so that none needs to be stored. A host's id is never used again, and so neither is this.
fn credential(keys: &Keys, user: &str) -> String {
    format!("{user}:{}", keys.digest(&json!(["zookeeper", user])))
}

pub fn access_for_host(app: &App, host_id: &str) -> Option<RegistryAccess> {
    let Access { servers, tls, .. } = app.cluster.zookeeper.clone()?;
    Some(RegistryAccess { servers, credential: credential(&app.keys, host_id), ca: tls.map(|tls| tls.ca) })
}

/// Until the scheduler stops.
pub async fn tend(app: &App) -> anyhow::Result<()> {
    let Some(access) = &app.cluster.zookeeper else { return Ok(()) };
    let (mut session, mut is_stopping) = (None, app.cluster.is_stopping.subscribe());
    let tending = async {
        loop {
            let Err(error) = use_session(app, access, &mut session).await;
            let problem = match error {
                Error::NoAuth => {
                    "its tree belongs to another credential; delete it, or choose another chroot".into()
                }
                Error::NoHosts | Error::Timeout | Error::ConnectionLoss | Error::SessionExpired => {
                    "no server answers".into()
                }
                other => other.to_string(),
            };
            let view = TreeView { problem: Some(problem.clone()), ..TreeView::default() };
            if app.cluster.tree.send_replace(view).problem.as_ref() != Some(&problem) {
                tracing::warn!("cannot use ZooKeeper: {problem}");
                app.fleet.write().by_id.values_mut().for_each(|host| host.is_registered = None);
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    tokio::select! {
        () = tending => {}
        _ = is_stopping.wait_for(|is_stopping| *is_stopping) => {}
    }
    if let Some(session) = session {
        session.close().await;
    }
    Ok(())
}

async fn use_session(app: &App, access: &Access, kept: &mut Option<Session>) -> Result<Infallible, Error> {
    let session = match kept.take().filter(|session| !session.has_ended()) {
        Some(session) => kept.insert(session),
        None => kept.insert(Session::open(access, app.cluster.timeout + Duration::from_secs(1)).await?),
    };
    session.lay_out().await?;
    tokio::select! {
        failure = stand(app, session) => failure,
        failure = publish(app, session) => failure,
    }
}

async fn stand(app: &App, session: &Session) -> Result<Infallible, Error> {
    let (cluster, mut ways) = (&app.cluster, app.cluster.way.subscribe());
    while session.is_connected() {
        let (own, mut watch) = (own_status(app).scheduler, Watch::default());
        let runtimes = own.runtimes.iter().map(ToString::to_string).collect();
        let node = Some(SchedulerNode { address: own.address, url: own.url, version: own.version, runtimes });
        let node = node.filter(|_| first_missing_runtime(&app.directory().stock).is_none() && !own.draining);
        let schedulers = Some(session.register_scheduler(&own.id, node.as_ref(), &mut watch).await?);
        let line = session.stand(&own.id, own.leader, &mut watch).await?;
        cluster.tree.send_modify(|tree| {
            tree.problem.take().inspect(|_| tracing::info!("ZooKeeper is back"));
            (tree.schedulers, tree.line) = (schedulers, line);
        });
        tokio::select! {
            _ = timeout(INTERVAL, session.changed(watch)) => {}
            _ = ways.changed() => {}
        }
    }
    Err(Error::ConnectionLoss)
}

async fn publish(app: &App, session: &Session) -> Result<Infallible, Error> {
    loop {
        if let Some(way) = app.cluster.way(INTERVAL).await.ok().filter(|way| way.trunk.is_none()) {
            way.while_open(publish_as_leader(app, session)).await.transpose()?;
            app.cluster.tree.send_modify(|tree| tree.mismatched_hosts = None);
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn publish_as_leader(app: &App, session: &Session) -> Result<Infallible, Error> {
    let mut published = Published::default();
    loop {
        let stock = &app.directory().stock;
        let active = stock.modules.iter().filter_map(|(name, module)| Some((name, module.active()?)));
        let modules = active.map(|(name, active)| {
            (name.clone(), json!({"version": active.manifest.version, "sha256": active.digest}))
        });
        session.publish_modules(&modules.collect()).await?;

        let hosts: Vec<_> = (app.fleet.read().after("").filter(|host| !host.record.revoked))
            .map(|host| (host.record.id.clone(), host.record.name.clone(), stock.settings_of(host)))
            .collect();
        let hosts = hosts.into_iter().map(|(id, name, settings)| {
            // The values of variables may be secrets.
            let variables: Vec<&String> = settings.variables.iter().flatten().map(|(name, _)| name).collect();
            let mut shown = json!(settings);
            shown["variables"] = json!(variables);
            HostNodes {
                credential: credential(&app.keys, &id),
                id,
                name,
                config: ConfigNode { version: stock.config_version, settings: shown },
            }
        });
        let hosts: Vec<HostNodes> = hosts.collect();
        let registered = session.publish_hosts(&hosts, &mut published).await?;

        let mut mismatched = 0;
        {
            let mut fleet = app.fleet.write();
            for (HostNodes { id, .. }, is_registered) in hosts.iter().zip(registered) {
                if let Some(host) = fleet.by_id.get_mut(id) {
                    host.is_registered = Some(is_registered);
                    mismatched += u32::from(host.link.is_some() != is_registered);
                }
            }
        }
        app.cluster.tree.send_modify(|tree| tree.mismatched_hosts = Some(mismatched));
        sleep(INTERVAL.max(TIME_PER_HOST * hosts.len() as u32)).await;
    }
}
