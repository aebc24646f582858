//! The options of `drover server`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use drover_model::releases::Component;
use drover_startup::{Common, files};
use drover_store::Location;
use drover_update::Builds;

/// Where the scheduler keeps things.
#[derive(Args, Clone, Default)]
pub struct Storage {
    /// The data folder [default: /var/lib/drover for root, else ~/.local/share/drover]
    #[arg(long, env = "DROVER_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// A postgres:// URL [default: SQLite in the data folder]
    #[arg(long, env = "DROVER_DATABASE", value_name = "URL", hide_env_values = true)]
    pub database: Option<String>,
    /// The key that protects the CA and signing keys in the database [default: DIR/master.key]
    #[arg(long, env = "DROVER_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<PathBuf>,
}

impl Storage {
    pub fn folder(&self) -> PathBuf {
        self.data.clone().unwrap_or_else(|| files::default_folder("drover"))
    }

    pub fn builds(&self) -> Builds {
        Builds::new(&self.folder().canonicalize().unwrap_or_else(|_| self.folder()), Component::Server)
    }

    pub fn key_file(&self) -> PathBuf {
        self.key_file.clone().unwrap_or_else(|| self.folder().join("master.key"))
    }

    pub(crate) fn sqlite_file(&self) -> PathBuf {
        self.folder().join("drover.db")
    }

    pub(crate) fn location(&self) -> anyhow::Result<Location> {
        let Some(url) = &self.database else { return Ok(Location::Sqlite(self.sqlite_file())) };
        ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "--database takes a postgres:// URL"
        );
        Ok(Location::Postgres(url.clone()))
    }
}

#[derive(Args, Clone)]
pub struct Options {
    #[command(flatten)]
    pub storage: Storage,
    /// For the API and dashboard. HTTP on loopback or with --behind-proxy, HTTPS otherwise
    #[arg(long, env = "DROVER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8420")]
    pub listen: SocketAddr,
    /// For agents and Thrift clients, always over TLS
    #[arg(long, env = "DROVER_THRIFT_LISTEN", value_name = "ADDR", default_value = "0.0.0.0:8421")]
    pub thrift_listen: SocketAddr,
    /// The address that agents dial, put in join tokens [default: this machine's name and the Thrift port]
    #[arg(long, env = "DROVER_ADVERTISE", value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// The address that browsers use, for links and single sign-on [default: from --listen]
    #[arg(long, env = "DROVER_PUBLIC_URL", value_name = "URL")]
    pub public_url: Option<url::Url>,
    /// A proxy in front ends TLS, and its X-Forwarded-For is to be trusted
    #[arg(long, env = "DROVER_BEHIND_PROXY")]
    pub behind_proxy: bool,
    /// A PEM certificate chain for HTTPS [default: one from Drover's own CA]
    #[arg(long, env = "DROVER_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM key of --tls-cert
    #[arg(long, env = "DROVER_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// How long an agent's certificate lasts. It is renewed after half of that
    #[arg(long, env = "DROVER_CERTIFICATE_LIFETIME", value_name = "DURATION", default_value = "90d")]
    pub certificate_lifetime: humantime::Duration,
    #[command(flatten)]
    pub cluster: ClusterOptions,
    #[command(flatten)]
    pub oidc: Oidc,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args, Clone)]
pub struct ClusterOptions {
    /// Join the cluster of schedulers that share this ZooKeeper, --database and key file. A /CHROOT may follow
    #[arg(long, env = "DROVER_ZOOKEEPER", value_name = "HOST:PORT,…")]
    pub zookeeper: Vec<String>,
    /// Speak TLS to ZooKeeper, and trust the PEM certificates in this file
    #[arg(long, env = "DROVER_ZOOKEEPER_CA", value_name = "FILE")]
    pub zookeeper_ca: Option<PathBuf>,
    /// The address at which other schedulers reach this one's Thrift port [default: --advertise]
    #[arg(long, env = "DROVER_PEER_ADDRESS", value_name = "HOST:PORT")]
    pub peer_address: Option<String>,
    /// How long the leader may be silent before another takes over
    #[arg(long, env = "DROVER_LEADER_TIMEOUT", value_name = "DURATION", default_value = "3s")]
    pub leader_timeout: humantime::Duration,
}

impl ClusterOptions {
    /// `None` if the scheduler is standalone.
    pub(crate) fn servers(&self) -> Option<String> {
        Some(self.zookeeper.join(",").split(',').map(str::trim).collect::<Vec<_>>().join(","))
            .filter(|servers| !servers.is_empty())
    }
}

impl Options {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let (cluster, is_clustered) = (&self.cluster, self.cluster.servers().is_some());
        ensure!(self.certificate_lifetime.as_secs() >= 1, "--certificate-lifetime must be a second or more");
        ensure!(
            (2..=60).contains(&cluster.leader_timeout.as_secs()),
            "--leader-timeout must be from 2s to 60s"
        );
        ensure!(
            !is_clustered || self.storage.database.is_some(),
            "--zookeeper needs --database, since the schedulers of a cluster share PostgreSQL"
        );
        ensure!(is_clustered || cluster.zookeeper_ca.is_none(), "--zookeeper-ca needs --zookeeper");
        self.oidc
            .oidc_issuer
            .as_deref()
            .map(crate::outbound::checked_url)
            .transpose()
            .context("in --oidc-issuer")
            .map(drop)
    }
}

#[derive(Args, Clone)]
pub struct Oidc {
    /// Turns on single sign-on with this OpenID Connect provider
    #[arg(long, env = "DROVER_OIDC_ISSUER", value_name = "URL")]
    pub oidc_issuer: Option<String>,
    /// Drover's client id at the provider
    #[arg(long, env = "DROVER_OIDC_CLIENT_ID", value_name = "ID", default_value = "drover")]
    pub oidc_client_id: String,
    /// Leave it out for a public client
    #[arg(long, env = "DROVER_OIDC_CLIENT_SECRET", value_name = "SECRET", hide_env_values = true)]
    pub oidc_client_secret: Option<String>,
    /// The scopes to ask for; some providers need `groups` too
    #[arg(long, env = "DROVER_OIDC_SCOPES", value_name = "SCOPES", default_value = "openid profile email")]
    pub oidc_scopes: String,
    /// The claim that lists a user's groups
    #[arg(long, env = "DROVER_OIDC_GROUPS_CLAIM", value_name = "CLAIM", default_value = "groups")]
    pub oidc_groups_claim: String,
}
