//! The host's key, certificate and scheduler, kept in `identity.json`.

use std::path::Path;

use anyhow::{Context, anyhow};
use drover_link::tls::{Credentials, Fingerprint};
use drover_registry::{Access, Tls};
use drover_schema::{HostCertificate, RegistryAccess};
use drover_startup::files;
use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

const FILE: &str = "identity.json";
const REMEMBERED_SESSIONS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Identity {
    #[serde(with = "hex")]
    key: Vec<u8>,
    pub enrolment: Option<Enrolment>,
    /// A random id for each recent connection. The scheduler keeps the latest, and so can tell when
    /// this folder has been put back to an earlier state or another copy of it has connected.
    sessions: Vec<String>,
    #[serde(default)]
    pub cluster: Cluster,
}

/// What the host last knew of it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub schedulers: Vec<String>,
    pub registry: Option<Registry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Registry {
    servers: String,
    credential: String,
    ca: Option<String>,
}

impl From<RegistryAccess> for Registry {
    fn from(RegistryAccess { servers, credential, ca }: RegistryAccess) -> Self {
        Self { servers, credential, ca }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Enrolment {
    pub name: String,
    pub scheduler: String,
    #[serde(with = "hex")]
    pub ca: Fingerprint,
    #[serde(with = "hex")]
    pub certificate: Vec<u8>,
    pub certificate_expires_ms: i64,
}

impl Identity {
    /// A new key is saved before it is used, so an enrolment whose reply was lost can be repeated.
    pub fn load_or_create() -> anyhow::Result<Self> {
        if let Some(bytes) = files::read_if_present(Path::new(FILE))? {
            return serde_json::from_slice(&bytes)
                .with_context(|| format!("{FILE} in the data folder is damaged"));
        }
        let key = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new())
            .map_err(|_| anyhow!("no randomness"))?;
        let identity = Self {
            key: key.as_ref().to_vec(),
            enrolment: None,
            sessions: Vec::new(),
            cluster: Cluster::default(),
        };
        identity.save()?;
        Ok(identity)
    }

    pub fn save(&self) -> anyhow::Result<()> {
        files::write_private(Path::new(FILE), &serde_json::to_vec_pretty(self)?)
            .with_context(|| format!("cannot write {FILE}"))
    }

    pub fn public_key(&self) -> anyhow::Result<Vec<u8>> {
        let pair = Ed25519KeyPair::from_pkcs8(&self.key)
            .map_err(|error| anyhow!("the key in {FILE} is damaged: {error}"))?;
        Ok(pair.public_key().as_ref().to_vec())
    }

    pub fn credentials(&self) -> Option<Credentials> {
        let chain = vec![self.enrolment.as_ref()?.certificate.clone().into()];
        Some(Credentials { chain, key: PrivatePkcs8KeyDer::from(self.key.clone()).into() })
    }

    /// With the host's name.
    pub fn registry_access(&self) -> Option<(Access, String)> {
        let (enrolment, Registry { servers, credential, ca }) =
            (self.enrolment.as_ref()?, self.cluster.registry.clone()?);
        let tls = ca.map(|ca| Tls { ca, certificate: enrolment.certificate.clone(), key: self.key.clone() });
        Some((Access { servers, credential, tls }, enrolment.name.clone()))
    }

    /// Returns whether it was news.
    pub fn remember(&mut self, change: impl FnOnce(&mut Cluster)) -> bool {
        let before = self.cluster.clone();
        change(&mut self.cluster);
        let is_news = self.cluster != before;
        if is_news && let Err(error) = self.save() {
            tracing::warn!("{error:#}");
        }
        is_news
    }

    pub fn renew(&mut self, certificate: HostCertificate) -> anyhow::Result<()> {
        if let Some(enrolment) = &mut self.enrolment {
            (enrolment.certificate, enrolment.certificate_expires_ms) =
                (certificate.der, certificate.expires_ms);
        }
        self.save()
    }

    /// Returns the earlier sessions and the id of a new one. A full disk must not keep the host from
    /// connecting, so the last id serves again if a new one cannot be saved.
    pub fn begin_session(&mut self) -> (Vec<String>, String) {
        let earlier = self.sessions.clone();
        self.sessions.drain(..earlier.len().saturating_sub(REMEMBERED_SESSIONS));
        self.sessions.push(uuid::Uuid::new_v4().simple().to_string());
        if let Err(error) = self.save() {
            tracing::warn!("{error:#}");
            self.sessions.clone_from(&earlier);
        }
        (earlier, self.sessions.last().cloned().unwrap_or_default())
    }
}
