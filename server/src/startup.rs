//! Starting a scheduler, and the way in from its own shell.

use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use drover_link::tls::{self, Credentials};
use drover_startup::files;
use drover_store::{Location, Store};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::task::JoinSet;

use crate::api::{self, Asset};
use crate::app::{App, Parts};
use crate::audit::AuditLog;
use crate::definitions::Definitions;
use crate::engine::Engine;
use crate::fleet::{self, Fleet};
use crate::keys::Keys;
use crate::options::{Options, Storage};
use crate::service::console;
use crate::workshop::Workshop;
use crate::{certificates, housekeeping, outbound, webhooks};

/// For the libraries that take rustls's process-wide provider.
pub fn install_tls_provider() {
    let _ = Arc::unwrap_or_clone(tls::provider()).install_default();
}

pub struct Scheduler {
    app: App,
    tasks: JoinSet<anyhow::Result<()>>,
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
        socket.listen(4096)?.into_std()
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

async fn open(storage: &Storage) -> anyhow::Result<(Store, Keys)> {
    let location = storage.location()?;
    if let Location::Sqlite(path) = &location {
        // SQLite would make it readable by all, and gives its log the same mode.
        use std::os::unix::fs::OpenOptionsExt;
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .with_context(|| format!("cannot open {}", path.display()))?;
    }
    let store = Store::open(&location).await.context("cannot open the database")?;
    let keys = Keys::load_or_create(&store, &storage.key_file()).await?;
    Ok((store.keyed(&keys.document_secret), keys))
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
        let dialled = url::Url::parse(&format!("thrift://{advertised}"))
            .ok()
            .filter(|url| url.port().is_some() && url.path().is_empty());
        let dialled = dialled.with_context(|| format!("--advertise takes HOST:PORT, not `{advertised}`"))?;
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
            chain: CertificateDer::pem_file_iter(chain)
                .and_then(Iterator::collect)
                .with_context(|| format!("in {}", chain.display()))?,
            key: PrivateKeyDer::from_pem_file(key).with_context(|| format!("in {}", key.display()))?,
        })),
        (None, None) => {
            Ok(addresses.is_https.then(|| keys.authority.for_scheduler(&addresses.hosts)).transpose()?)
        }
        _ => bail!("--tls-cert and --tls-key go together"),
    }
}

impl Scheduler {
    /// Returns once it takes requests. `dashboard` is the files of the dashboard, or none.
    pub async fn start(options: Options, dashboard: &'static [Asset]) -> anyhow::Result<Self> {
        drover_startup::raise_open_files_limit()?;
        options
            .oidc
            .oidc_issuer
            .as_deref()
            .map(outbound::checked_url)
            .transpose()
            .context("in --oidc-issuer")?;
        ensure!(
            options.certificate_lifetime.as_secs() >= 1,
            "--certificate-lifetime must be a second or more"
        );
        let folder = files::make_folder(&options.storage.folder())?;
        let lock = files::try_lock(&folder.join("server.lock"))?
            .with_context(|| format!("another scheduler is running on {}", folder.display()))?;
        let (http, thrift) = (bind(options.listen)?, bind(options.thrift_listen)?);
        let addresses = Addresses::new(&options, http.local_addr()?, thrift.local_addr()?)?;
        let (store, keys) = open(&options.storage).await?;
        let https = https_credentials(&options, &keys, &addresses)?;
        let acceptor =
            tls::acceptor(&keys.authority.certificate, keys.authority.for_scheduler(&addresses.hosts)?)?;
        let ca = certificates::pem("CERTIFICATE", &keys.authority.certificate).into_bytes();
        if files::read_if_present(&folder.join("ca.pem"))?.as_ref() != Some(&ca) {
            files::write_private(&folder.join("ca.pem"), &ca).context("cannot write ca.pem")?;
        }

        let leadership = store.take_leadership().await?;
        let scheduler = drover_model::system::Scheduler {
            id: crate::new_id(),
            leader: true,
            ready: true,
            url: addresses.url,
            version: env!("CARGO_PKG_VERSION").into(),
            runtimes: Vec::new(),
            epoch: leadership.epoch,
            started_at: crate::now(),
        };
        let (engine, inbox) = Engine::new();
        let app = App::new(Parts {
            workshop: Workshop::new(private_files(&options)?),
            options,
            scheduler,
            advertised: addresses.advertised,
            fleet: Fleet::load(&store).await?,
            crons: Default::default(),
            definitions: Definitions::load(&store).await?,
            audit: AuditLog::load(&store).await?,
            store,
            leadership,
            keys,
            engine,
            directory: Default::default(),
            events: Default::default(),
            guards: Default::default(),
            metrics: Default::default(),
            deliveries_due: Default::default(),
            pruning_due: Default::default(),
        });
        let sign_in_link = console::first_start(&app, &folder).await?;
        app.directory.refresh(&app.store).await?;

        let mut tasks = JoinSet::new();
        tasks.spawn(crate::engine::start(app.clone(), inbox).await?);
        tasks.spawn(fleet::accept_for_ever(
            app.clone(),
            tokio::net::TcpListener::from_std(thrift)?,
            acceptor,
        ));
        tasks.spawn(api::serve(app.clone(), http, https, dashboard)?);
        tasks.spawn(never_fails(crate::audit::chain_for_ever(app.clone())));
        tasks.spawn(never_fails(webhooks::deliver_for_ever(app.clone())));
        tasks.spawn(never_fails(housekeeping::tidy_for_ever(app.clone())));
        tasks.spawn(never_fails(housekeeping::prune_for_ever(app.clone())));
        tracing::info!("ready at {}; agents dial {}", app.scheduler.url, app.advertised);
        if dashboard.is_empty() {
            tracing::warn!("{}", api::NO_DASHBOARD);
        }
        Ok(Self { app, tasks, sign_in_link, _lock: lock })
    }

    pub fn url(&self) -> &str {
        &self.app.scheduler.url
    }

    /// The address that agents dial.
    pub fn advertised(&self) -> &str {
        &self.app.advertised
    }

    /// Another link that signs the admin in, once.
    pub async fn new_sign_in_link(&self) -> anyhow::Result<String> {
        Ok(console::sign_in_link(&self.app).await?)
    }

    /// Runs until `stop` ends or a part fails. Commands go on without it, so there is nothing to wind down.
    pub async fn run_until(mut self, stop: impl Future) -> anyhow::Result<()> {
        let outcome = tokio::select! {
            _ = stop => Ok(()),
            Some(ended) = self.tasks.join_next() => ended?,
        };
        self.app.audit.try_catch_up(&self.app).await;
        outcome
    }
}

async fn never_fails(task: impl Future) -> anyhow::Result<()> {
    task.await;
    Ok(())
}

/// Makes `user` an admin again and returns a token for them, whether or not a scheduler is running.
pub async fn recover(storage: &Storage, user: &str) -> anyhow::Result<String> {
    ensure!(
        storage.key_file().exists(),
        "{} does not exist; give the scheduler's --data",
        storage.key_file().display()
    );
    let (store, keys) = open(storage).await?;
    let token = console::recover(&store, &keys, user).await?;
    // So that a running scheduler knows the token by the time that it is printed.
    tokio::time::sleep(housekeeping::REFRESH_INTERVAL.mul_f32(1.5)).await;
    Ok(token)
}
