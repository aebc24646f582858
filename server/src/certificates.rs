//! The scheduler's own certificate authority.

use drover_link::tls::{Credentials, SCHEDULER_NAME};
use drover_model::Timestamp;
use drover_schema::HostCertificate;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use crate::keys::random;

#[derive(Serialize, Deserialize)]
pub struct StoredAuthority {
    #[serde(with = "hex")]
    key: Vec<u8>,
    #[serde(with = "hex")]
    certificate: Vec<u8>,
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: CertificateDer<'static>,
}

/// rcgen's own choice is P-384, with which ring takes milliseconds for each handshake.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Valid from 1975 to 4096 unless changed, so that a host with a wrong clock can still be reached and mended.
fn parameters(common_name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.serial_number = Some(SerialNumber::from_slice(&random::<16>()));
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.use_authority_key_identifier_extension = true;
    parameters
}

fn authority_parameters() -> CertificateParams {
    let mut parameters = parameters("Drover CA");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

impl StoredAuthority {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = new_key()?;
        Ok(Self {
            certificate: authority_parameters().self_signed(&key)?.der().to_vec(),
            key: key.serialize_der(),
        })
    }
}

/// What each scheduler shows to the leader and to ZooKeeper. Only a holder of the key file can make it.
pub struct PeerIdentity {
    /// In hex.
    pub public_key: String,
    pub certificate: Vec<u8>,
    /// PKCS #8.
    pub key: Vec<u8>,
}

impl PeerIdentity {
    pub fn credentials(&self) -> Credentials {
        Credentials {
            chain: vec![self.certificate.clone().into()],
            key: PrivatePkcs8KeyDer::from(self.key.clone()).into(),
        }
    }
}

struct HostKey<'a>(&'a [u8]);

impl PublicKeyData for HostKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl Authority {
    pub fn new(stored: StoredAuthority) -> Result<Self, rcgen::Error> {
        Ok(Self {
            issuer: Issuer::new(authority_parameters(), KeyPair::try_from(stored.key)?),
            certificate: stored.certificate.into(),
        })
    }

    /// A new key and certificate for this process. The chain includes the CA, which agents pin.
    pub fn for_scheduler(&self, hosts: &[String]) -> Result<Credentials, rcgen::Error> {
        let mut parameters = parameters("Drover scheduler");
        let names =
            hosts.iter().cloned().chain([SCHEDULER_NAME, "localhost", "127.0.0.1", "::1"].map(String::from));
        parameters.subject_alt_names = CertificateParams::new(names.collect::<Vec<_>>())?.subject_alt_names;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let leaf = parameters.signed_by(&key, &self.issuer)?.der().clone();
        Ok(Credentials {
            chain: vec![leaf, self.certificate.clone()],
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        })
    }

    pub fn for_peers(&self, seed: &[u8]) -> Result<PeerIdentity, rcgen::Error> {
        /// RFC 8410: what comes before the seed in an Ed25519 private key.
        const PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        let (key, mut parameters) = ([PREFIX, seed].concat(), parameters("Drover scheduler"));
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let pair = KeyPair::try_from(&key[..])?;
        let certificate = parameters.signed_by(&pair, &self.issuer)?.der().to_vec();
        Ok(PeerIdentity { public_key: hex::encode(pair.public_key_raw()), certificate, key })
    }

    /// Good for a client only, so a stolen host key cannot pass for a scheduler.
    pub fn for_host(
        &self,
        id: &str,
        public_key: &[u8],
        expires: Timestamp,
    ) -> drover_model::Result<HostCertificate> {
        let failed = |error: &dyn std::error::Error| {
            drover_model::Error::internal(format!("cannot issue a certificate: {error}"))
        };
        let mut parameters = parameters(id);
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        parameters.not_after =
            time::OffsetDateTime::from_unix_timestamp(expires.0 / 1000).map_err(|error| failed(&error))?;
        let certificate =
            parameters.signed_by(&HostKey(public_key), &self.issuer).map_err(|error| failed(&error))?;
        Ok(HostCertificate { der: certificate.der().to_vec(), expires_ms: expires.0 })
    }
}

pub fn pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(
        &pem::Pem::new(label, der),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    )
}

#[cfg(test)]
mod tests {
    use drover_link::tls;
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn an_agent_and_a_scheduler_agree_on_the_quick_key_exchange_at_once() {
        let authority = Authority::new(StoredAuthority::generate().unwrap()).unwrap();
        let acceptor = tls::acceptor(&authority.certificate, authority.for_scheduler(&[]).unwrap()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let accepting = acceptor.accept(listener.accept().await.unwrap().0);
        let (accepted, _agent) =
            tokio::join!(accepting, tls::connect(stream, tls::fingerprint(&authority.certificate), None));
        let (_, agreed) = accepted.unwrap().into_inner();
        assert_eq!(agreed.negotiated_key_exchange_group().unwrap().name(), rustls::NamedGroup::X25519);
        assert_eq!(agreed.handshake_kind(), Some(rustls::HandshakeKind::Full));
    }
}
