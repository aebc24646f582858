//! What the operator's key signs, and the public half that each machine pins.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use drover_model::releases::{Component, Release};
use drover_startup::files;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

const PIN: &str = "release.pub";

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn from_seed(seed: &[u8]) -> anyhow::Result<Self> {
        Ok(Self(Ed25519KeyPair::from_seed_unchecked(seed).map_err(|_| anyhow!("a seed is 32 bytes"))?))
    }

    pub fn public_key(&self) -> String {
        hex::encode(self.0.public_key())
    }

    pub fn sign(&self, statement: &str) -> String {
        hex::encode(self.0.sign(statement.as_bytes()))
    }
}

pub fn of_release(component: Component, version: &str, platform: &str, digest: &str) -> String {
    format!("drover release\n{component}\n{version}\n{platform}\n{digest}\n")
}

pub fn of_new_key(public_key: &str) -> String {
    format!("drover release key\n{public_key}\n")
}

/// Key and signature are in hex.
pub fn is_signed(statement: &str, public_key: &str, signature: &str) -> bool {
    let (Ok(key), Ok(signature)) = (hex::decode(public_key), hex::decode(signature)) else { return false };
    UnparsedPublicKey::new(&ED25519, key).verify(statement.as_bytes(), &signature).is_ok()
}

pub fn is_signed_release(
    Release { component, version, platform, digest, signature, .. }: &Release,
    public_key: &str,
) -> bool {
    is_signed(&of_release(*component, version, platform, digest), public_key, signature)
}

/// Returns the key that this folder trusts, having followed the chain as far as each key is signed by the one
/// before. A folder with no key yet takes the last. Each link is a key and that signature, the oldest first.
pub fn pin(folder: &Path, chain: &[(&str, &str)]) -> anyhow::Result<Option<String>> {
    let path = folder.join(PIN);
    // However an editor has saved it, UTF-16 included.
    let digits = |text: Vec<u8>| {
        text.into_iter()
            .filter(u8::is_ascii_hexdigit)
            .map(|digit| char::from(digit).to_ascii_lowercase())
            .collect()
    };
    let known: Option<String> = files::read_if_present(&path)?.map(digits);
    let Some(mut trusted) = known.as_deref().or(chain.last().map(|(key, _)| *key)) else { return Ok(None) };
    for (key, signature) in chain
        .iter()
        .skip_while({
            let first = trusted;
            move |(key, _)| *key != first
        })
        .skip(1)
    {
        if !is_signed(&of_new_key(key), trusted, signature) {
            break;
        }
        trusted = key;
    }
    if known.as_deref() != Some(trusted) {
        files::write_private(&path, format!("{trusted}\n").as_bytes())
            .with_context(|| format!("cannot write {PIN}"))?;
        tracing::info!("pinned the release key {trusted}");
    }
    Ok(Some(trusted.into()))
}

/// All that can be checked of a release before its bytes are fetched.
pub fn check(folder: &Path, chain: &[(&str, &str)], release: &Release) -> anyhow::Result<()> {
    let (key, platform) =
        (pin(folder, chain)?.context("no release key is known here")?, crate::own_platform());
    ensure!(
        is_signed_release(release, &key),
        "the release is not signed by the key that is pinned here, {key}"
    );
    ensure!(release.platform == platform, "the release is for {}, and this is {platform}", release.platform);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_moves_only_by_a_signature_of_the_pinned_key() {
        let folder = tempfile::tempdir().unwrap();
        let keys = [1, 2, 3, 4].map(|byte| SigningKey::from_seed(&[byte; 32]).unwrap());
        let [a, b, c, stranger] = keys.each_ref().map(SigningKey::public_key);
        let by = |signer: usize, key: &str| keys[signer].sign(&of_new_key(key));
        let after = |chain: &[(&str, &str)]| pin(folder.path(), chain).unwrap();
        assert_eq!(after(&[]), None);
        assert_eq!(after(&[(&a, "")]), Some(a.clone()));
        assert_eq!(after(&[(&stranger, "")]), Some(a.clone()));
        assert_eq!(after(&[(&a, ""), (&stranger, &by(3, &stranger))]), Some(a.clone()));
        assert_eq!(after(&[(&a, ""), (&b, &by(0, &b)), (&c, &by(1, &c))]), Some(c.clone()));
        assert_eq!(after(&[(&a, "")]), Some(c));
    }

    #[test]
    fn a_release_is_refused_if_any_signed_part_or_its_platform_differs() {
        let (folder, key) = (tempfile::tempdir().unwrap(), SigningKey::from_seed(&[1; 32]).unwrap());
        let signed = |platform: String| Release {
            signature: key.sign(&of_release(Component::Agent, "2", &platform, "ab")),
            version: "2".into(),
            digest: "ab".into(),
            platform,
            ..Release::default()
        };
        let checked = |release| {
            check(folder.path(), &[(&key.public_key(), "")], &release).map_err(|error| error.to_string())
        };
        let good = signed(crate::own_platform());
        assert_eq!(checked(good.clone()), Ok(()));
        assert!(checked(signed("plan9-mips".into())).unwrap_err().contains("is for plan9-mips"));
        for changed in [
            Release { version: "3".into(), ..good.clone() },
            Release { digest: "cd".into(), ..good.clone() },
            Release { component: Component::Server, ..good.clone() },
            Release { platform: good.platform.clone(), ..signed("plan9-mips".into()) },
        ] {
            assert!(checked(changed).unwrap_err().contains("not signed"));
        }
    }
}
