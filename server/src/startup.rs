//! Starting a scheduler, and the way in from its own shell.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_link::tls::{self, Credentials};
use drover_startup::files;
use drover_store::Location;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use crate::api::{self, Asset};
use crate::app::{App, Parts};
use crate::cluster::{self, Cluster};
use crate::keys::Keys;
use crate::options::{Options, Storage};
use crate::service::console;
use crate::workshop::Workshop;
use crate::{certificates, fleet, housekeeping, never_fails, storage, updates};

const LEAVING_TIME: Duration = Duration::from_secs(5);

/// What the program that runs a scheduler brings to it.
#[derive(Clone, Copy)]
pub struct Program {
    pub version: &'static str,
    /// Its files, or none.
    pub dashboard: &'static [Asset],
    /// Whether it heeds `Ending::Restart`, which an update needs.
    pub can_restart: bool,
}

#[derive(PartialEq)]
pub enum Ending {
    Stop,
    Restart,
}

pub struct Scheduler {
    app: App,
    tasks: JoinSet<anyhow::Result<()>>,
    membership: JoinHandle<anyhow::Result<()>>,
    /// On the first start: a link that signs the admin in, once.
    pub sign_in_link: Option<String>,
    _lock: File,
}

fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // Room for a whole fleet that reconnects at once.
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// All that holds a key or a record, wherever the options have put it.
fn private_files(options: &Options) -> anyhow::Result<impl Iterator<Item = PathBuf> + use<>> {
    let mut paths = vec![options.storage.folder(), options.storage.key_file()];
    if let Location::Sqlite(path) = options.storage.location()? {
        paths.extend(["", "-wal", "-shm"].map(|ending| format!("{}{ending}", path.display()).into()));
    }
    let passwords = std::env::var_os("PGPASSFILE")
        .map(Into::into)
        .into_iter()
        .chain(std::env::home_dir().map(|home| home.join(".pgpass")));
    Ok(paths.into_iter().chain(options.tls_key.clone()).chain(options.common.config.clone()).chain(passwords))
}

fn dialable(flag: &str, address: &str) -> anyhow::Result<url::Url> {
    let url = url::Url::parse(&format!("thrift://{address}"))
        .ok()
        .filter(|url| url.port().is_some() && url.path().is_empty() && !address.contains(','));
    url.with_context(|| format!("{flag} takes HOST:PORT, not `{address}`"))
}

/// The addresses by which others reach this scheduler.
struct Addresses {
    advertised: String,
    url: String,
    is_https: bool,
    /// For its certificates.
    hosts: Vec<String>,
}

impl Addresses {
    fn new(options: &Options, http: SocketAddr, thrift: SocketAddr) -> anyhow::Result<Self> {
        let machine = drover_startup::host_name();
        let reachable = |bound: SocketAddr| {
            if bound.ip().is_unspecified() {
                format!("{machine}:{}", bound.port())
            } else {
                bound.to_string()
            }
        };
        let advertised = options.advertise.clone().unwrap_or_else(|| reachable(thrift));
        let is_https = options.tls_cert.is_some() || !(http.ip().is_loopback() || options.behind_proxy);
        let url = match &options.public_url {
            Some(url) if url.path() != "/" || !url.has_host() => {
                bail!("--public-url takes a scheme and a host, with no path")
            }
            Some(url) => url.clone(),
            None => format!("{}://{}", if is_https { "https" } else { "http" }, reachable(http)).parse()?,
        };
        let dialled = dialable("--advertise", &advertised)?;
        let hosts = [dialled.host_str(), url.host_str()]
            .into_iter()
            .flatten()
            .map(|host| host.trim_matches(['[', ']']).to_owned());
        Ok(Self { advertised, url: url.origin().ascii_serialization(), is_https, hosts: hosts.collect() })
    }
}

fn https_credentials(
    options: &Options,
    keys: &Keys,
    addresses: &Addresses,
) -> anyhow::Result<Option<Credentials>> {
    match (&options.tls_cert, &options.tls_key) {
        (Some(chain), Some(key)) => Ok(Some(Credentials {
            chain: CertificateDer::pem_slice_iter(files::read_pem(chain)?.as_bytes())
                .collect::<Result<_, _>>()
                .with_context(|| format!("in {}", chain.display()))?,
            key: PrivateKeyDer::from_pem_slice(files::read_pem(key)?.as_bytes())
                .with_context(|| format!("in {}", key.display()))?,
        })),
        (None, None) => {
            Ok(addresses.is_https.then(|| keys.authority.for_scheduler(&addresses.hosts)).transpose()?)
        }
        _ => bail!("--tls-cert and --tls-key go together"),
    }
}

impl Scheduler {
    /// Returns once it takes requests.
    pub async fn start(options: Options, program: Program) -> anyhow::Result<Self> {
        let open_files = drover_startup::os::raise_open_files_limit()?;
        options.check()?;
        let folder = files::make_folder(&options.storage.folder())?;
        let lock = storage::lock(&folder)?;
        let (http, thrift) = (bind(options.listen)?, bind(options.thrift_listen)?);
        let addresses = Addresses::new(&options, http.local_addr()?, thrift.local_addr()?)?;
        let (store, keys) = storage::open(&options.storage).await?;
        let zookeeper = cluster::access(&options.cluster, &keys)?;
        let presence = storage::claim(&store, zookeeper.is_some()).await?;
        let https = https_credentials(&options, &keys, &addresses)?;
        let acceptor =
            tls::acceptor(&keys.authority.certificate, keys.authority.for_scheduler(&addresses.hosts)?)?;
        let ca = certificates::pem("CERTIFICATE", &keys.authority.certificate).into_bytes();
        if files::read_if_present(&folder.join("ca.pem"))?.as_ref() != Some(&ca) {
            files::write_private(&folder.join("ca.pem"), &ca).context("cannot write ca.pem")?;
        }

        let peer_address = options.cluster.peer_address.clone().unwrap_or(addresses.advertised.clone());
        dialable("--peer-address", &peer_address)?;
        let scheduler = drover_model::system::Scheduler {
            id: crate::new_id(),
            url: addresses.url,
            address: addresses.advertised,
            version: program.version.into(),
            started_at: crate::now(),
            ..Default::default()
        };
        let app = App::new(Parts {
            workshop: Workshop::new(private_files(&options)?),
            cluster: Cluster::new(zookeeper, peer_address, *options.cluster.leader_timeout),
            options,
            program,
            scheduler,
            store,
            keys,
            fleet: Default::default(),
            crons: Default::default(),
            definitions: Default::default(),
            audit: Default::default(),
            engine: Default::default(),
            directory: Default::default(),
            events: Default::default(),
            guards: Default::default(),
            strangers: crate::strangers::Strangers::new(open_files),
            metrics: Default::default(),
            deliveries_due: Default::default(),
            pruning_due: Default::default(),
            checkpoint_due: Default::default(),
        });
        let sign_in_link = console::first_start(&app, &folder).await?;
        app.directory.refresh(&app.store).await?;

        let mut tasks = JoinSet::new();
        let mut membership = tokio::spawn(cluster::run(app.clone(), presence));
        // In a cluster, calls wait for a leader, and `/readyz` says when there is one.
        if app.cluster.is_standalone() {
            tokio::select! {
                way = app.cluster.way(Duration::MAX) => drop(way?),
                ended = &mut membership => ended??,
            }
        }
        tasks.spawn(fleet::accept_for_ever(app.clone(), thrift, acceptor));
        tasks.spawn(api::serve(app.clone(), http, https, program.dashboard)?);
        tasks.spawn(never_fails(crate::audit::chain_for_ever(app.clone())));
        tasks.spawn(never_fails(housekeeping::checkpoint_for_ever(app.clone())));
        tracing::info!("ready at {}; agents dial {}", app.scheduler.url, app.scheduler.address);
        if program.dashboard.is_empty() {
            tracing::warn!("{}", api::NO_DASHBOARD);
        }
        Ok(Self { app, tasks, membership, sign_in_link, _lock: lock })
    }

    pub fn url(&self) -> &str {
        &self.app.scheduler.url
    }

    /// The address that agents dial.
    pub fn advertised(&self) -> &str {
        &self.app.scheduler.address
    }

    /// Another link that signs the admin in, once.
    pub async fn new_sign_in_link(&self) -> anyhow::Result<String> {
        Ok(console::sign_in_link(&self.app).await?)
    }

    /// Runs until `stop` ends or a part fails. Commands go on without it, so it has only the lead to hand over.
    pub async fn run_until(mut self, stop: impl Future) -> anyhow::Result<Ending> {
        let outcome = tokio::select! {
            _ = stop => Ok(Ending::Stop),
            () = updates::schedulers::until_restart(&self.app) => Ok(Ending::Restart),
            Some(ended) = self.tasks.join_next() => ended?.map(|()| Ending::Stop),
            ended = &mut self.membership => return ended?.map(|()| Ending::Stop),
        };
        let _ = timeout(LEAVING_TIME, self.app.audit.try_catch_up(&self.app)).await;
        self.app.cluster.is_stopping.send_replace(true);
        if let Ok(Ok(Err(error))) = timeout(LEAVING_TIME, self.membership).await {
            tracing::warn!("cannot tell the other schedulers that this one has stopped: {error:#}");
        }
        outcome
    }
}

/// Makes `user` an admin again and returns a token for them, whether or not a scheduler is running.
pub async fn recover(storage: &Storage, user: &str) -> anyhow::Result<String> {
    let (store, keys) = storage::open_used(storage).await?;
    let token = console::recover(&store, &keys, user).await?;
    // So that a running scheduler knows the token by the time that it is printed.
    tokio::time::sleep(housekeeping::REFRESH_INTERVAL.mul_f32(2.5)).await;
    Ok(token)
}
