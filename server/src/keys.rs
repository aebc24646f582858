//! The scheduler's secrets. They are stored in the database, encrypted under the key file.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use drover_startup::files;
use drover_store::Store;
use drover_store::documents::{KEYS_ID, SealedKeys};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use ring::signature::Ed25519KeyPair;
use ring::{digest, hmac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::certificates::{Authority, PeerIdentity, StoredAuthority};

pub struct Keys {
    pub master: MasterKey,
    pub authority: Authority,
    pub session_secret: [u8; 32],
    pub document_secret: [u8; 32],
    pub audit_mac: hmac::Key,
    pub audit_signer: Ed25519KeyPair,
    pub peer: PeerIdentity,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    authority: StoredAuthority,
    session: [u8; 32],
    documents: [u8; 32],
    audit_mac: [u8; 32],
    audit_signer: [u8; 32],
}

pub fn random<const N: usize>() -> [u8; N] {
    generate::<[u8; 64]>(&SystemRandom::new()).expect("the system has randomness").expose()[..N]
        .try_into()
        .expect("at most 64 bytes")
}

pub fn random_secret() -> String {
    hex::encode(random::<24>())
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes.as_ref()))
}

impl Keys {
    /// Keyed, so that it helps nobody to guess a secret among the parts.
    pub fn digest(&self, parts: &serde_json::Value) -> String {
        hex::encode(hmac::sign(&self.audit_mac, format!("digest {parts}").as_bytes()))
    }

    /// Makes the keys, and the key file if there is none, when the database has none yet.
    pub async fn load_or_create(store: &Store, key_file: &Path) -> anyhow::Result<Self> {
        let mut transaction = store.begin().await?;
        // As a lock, or two first starts could each make keys.
        transaction.advance_directory().await?;
        let stored = transaction.document::<SealedKeys>(KEYS_ID).await?;
        let master = MasterKey::load(key_file, stored.is_none())?;
        let secrets: Secrets = match stored {
            Some(stored) => master
                .open(KEYS_ID, &stored.sealed)
                .with_context(|| format!("{} is not this database's key", key_file.display()))?,
            None => {
                let secrets = Secrets {
                    authority: StoredAuthority::generate()?,
                    session: random(),
                    documents: random(),
                    audit_mac: random(),
                    audit_signer: random(),
                };
                transaction.put(&SealedKeys { sealed: master.seal(KEYS_ID, &secrets) }).await?;
                transaction.commit().await?;
                secrets
            }
        };
        let (authority, audit_mac) =
            (Authority::new(secrets.authority)?, hmac::Key::new(hmac::HMAC_SHA256, &secrets.audit_mac));
        Ok(Self {
            master,
            peer: authority.for_peers(hmac::sign(&audit_mac, b"peer key").as_ref())?,
            authority,
            session_secret: secrets.session,
            document_secret: secrets.documents,
            audit_mac,
            audit_signer: Ed25519KeyPair::from_seed_unchecked(&secrets.audit_signer)
                .map_err(|error| anyhow!("{error}"))?,
        })
    }
}

pub struct MasterKey(LessSafeKey);

impl MasterKey {
    fn load(path: &Path, may_create: bool) -> anyhow::Result<Self> {
        let text = match files::read_if_present(path)? {
            Some(text) => text,
            None if may_create => {
                let text = (hex::encode(random::<32>()) + "\n").into_bytes();
                files::write_private(path, &text)
                    .with_context(|| format!("cannot write {}", path.display()))?;
                text
            }
            None => bail!("this database needs its key file, and {} does not exist", path.display()),
        };
        let key = hex::decode(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii())
            .ok()
            .and_then(|bytes| UnboundKey::new(&AES_256_GCM, &bytes).ok());
        Ok(Self(LessSafeKey::new(
            key.with_context(|| format!("{} should hold 64 hex digits", path.display()))?,
        )))
    }

    /// `purpose` is authenticated too, so that one sealed value cannot stand in for another.
    pub fn seal(&self, purpose: &str, value: &impl Serialize) -> String {
        let (nonce, mut bytes) = (random(), serde_json::to_vec(value).expect("plain data"));
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut bytes)
            .expect("a short value");
        BASE64_URL_SAFE_NO_PAD.encode([&nonce[..], &bytes].concat())
    }

    pub fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &str) -> Option<T> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut()?;
        serde_json::from_slice(
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), rest).ok()?,
        )
        .ok()
    }
}
