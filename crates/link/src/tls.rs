//! TLS for both ends of a link. All trust comes from the scheduler's own CA.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    ServerConfig, SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

/// Every scheduler's certificate has this name too, so an agent can reach it through any address.
pub const SCHEDULER_NAME: &str = "scheduler.drover.internal";

pub type Fingerprint = [u8; 32];

pub struct Credentials {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

pub fn fingerprint(certificate: &[u8]) -> Fingerprint {
    ring::digest::digest(&ring::digest::SHA256, certificate)
        .as_ref()
        .try_into()
        .expect("SHA-256 has 32 bytes")
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and cross-builds for Windows"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// For the libraries that take rustls's process-wide provider.
pub fn install_provider() {
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}

fn roots(ca: &CertificateDer) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.clone())?;
    Ok(roots)
}

/// Connects to a scheduler whose CA has this fingerprint.
pub async fn connect(
    stream: TcpStream,
    ca: Fingerprint,
    credentials: Option<Credentials>,
) -> std::io::Result<client::TlsStream<TcpStream>> {
    let config = client_config(ca, credentials).map_err(std::io::Error::other)?;
    let name = ServerName::try_from(SCHEDULER_NAME).expect("a valid name");
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

fn client_config(ca: Fingerprint, credentials: Option<Credentials>) -> Result<ClientConfig, Error> {
    // Offered P-384 too, a scheduler takes that whatever the order, and it costs each side a millisecond.
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    let builder = ClientConfig::builder_with_provider(
        CryptoProvider { kx_groups, ..Arc::unwrap_or_clone(provider()) }.into(),
    )
    .with_protocol_versions(&[&rustls::version::TLS13])?
    .dangerous()
    .with_custom_certificate_verifier(Arc::new(PinnedCa { ca, provider: provider() }));
    let mut config = match credentials {
        Some(Credentials { chain, key }) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Accepts agents, which show a certificate from `ca`, and strangers, which show none.
pub fn acceptor(ca: &CertificateDer, credentials: Credentials) -> Result<TlsAcceptor, Error> {
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots(ca)?), provider())
        .build()
        .map_err(|error| Error::General(error.to_string()))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(AgentCertificates(verifier)))
        .with_single_cert(credentials.chain, credentials.key)?;
    config.send_tls13_tickets = 0;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// The raw Ed25519 key that the client proved it holds.
pub fn peer_key(stream: &server::TlsStream<TcpStream>) -> Option<Vec<u8>> {
    let certificate = ParsedCertificate::try_from(stream.get_ref().1.peer_certificates()?.first()?).ok()?;
    certificate.subject_public_key_info().last_chunk::<32>().map(|key| key.to_vec())
}

/// Finds the pinned CA in the chain that the scheduler sends, then verifies the chain against it.
#[derive(Debug)]
struct PinnedCa {
    ca: Fingerprint,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain.iter().find(|certificate| fingerprint(certificate) == self.ca);
        let ca = ca.ok_or_else(|| {
            Error::General("this scheduler is not the one that the join token named".into())
        })?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots(ca)?, &[], now, algorithms)?;
        verify_server_name(&leaf, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

/// Lets an expired certificate in, so that a host that was off for months can renew it. The caller
/// checks the key against the enrolled hosts on every connection, which is what revokes one.
#[derive(Debug)]
struct AgentCertificates(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for AgentCertificates {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.0.verify_client_cert(leaf, chain, now) {
            Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
                self.0.verify_client_cert(leaf, chain, not_after)
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
