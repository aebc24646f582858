//! Release keys and releases. The scheduler holds no key that could sign one.

use drover_model::access::Permission;
use drover_model::releases::{
    self, AddReleaseKey, ListReleaseKeys, ListReleases, MAX_RELEASE_BYTES, NewRelease, PublishRelease,
    Release, ReleaseKey, RemoveRelease,
};
use drover_model::{Error, Page, Result, names};
use drover_update::signing;
use futures_util::TryStreamExt;
use serde_json::json;

use crate::app::App;
use crate::caller::Caller;
use crate::{files, now, updates};

const MAX_KEYS: usize = 100;
const MAX_RELEASES: usize = 500;

pub fn require_sight(caller: &Caller) -> Result<()> {
    caller.require(Permission::ManageSettings).or_else(|_| caller.require_somewhere(Permission::View))
}

/// In the order given.
fn page<'a, T: Clone + 'a>(
    items: impl Iterator<Item = &'a T>,
    cursor: Option<String>,
    limit: Option<u32>,
) -> Result<Page<T>> {
    let numbered = Page::of(items.enumerate().collect(), cursor, limit, |(at, _)| format!("{at:04}"))?;
    Ok(numbered.map(|(_, item)| item.clone()))
}

pub async fn keys(
    app: App,
    caller: Caller,
    ListReleaseKeys { cursor, limit }: ListReleaseKeys,
) -> Result<Page<ReleaseKey>> {
    require_sight(&caller)?;
    page(app.directory().stock.shelf.keys.iter(), cursor, limit)
}

pub async fn add_key(app: App, caller: Caller, operation: AddReleaseKey) -> Result<ReleaseKey> {
    caller.require(Permission::ManageSettings)?;
    let public_key = operation.input.public_key.to_lowercase();
    if public_key.len() != 64 || hex::decode(&public_key).is_err() {
        return Err(Error::invalid("a release key is 64 hex digits"));
    }
    let add = updates::change(&app, |shelf| {
        if shelf.keys.len() >= MAX_KEYS || shelf.keys.iter().any(|key| key.public_key == public_key) {
            return Err(Error::conflict(format!(
                "a key can be used only once, and there are at most {MAX_KEYS}"
            )));
        }
        let signature = shelf.keys.last().map(|old| {
            let is_right = |signature: &String| {
                signing::is_signed(&signing::of_new_key(&public_key), &old.public_key, signature)
            };
            let refusal = || {
                Error::forbidden(format!(
                    "the release key is {}, and replacing it takes its signature",
                    old.public_key
                ))
            };
            operation.input.signature.clone().filter(is_right).ok_or_else(refusal)
        });
        let key = ReleaseKey {
            signature: signature.transpose()?,
            public_key,
            added_by: caller.name.clone(),
            added_at: now(),
        };
        let entry = caller.did(&operation).change(shelf.keys.last(), Some(&key));
        shelf.keys.push(key.clone());
        Ok((key, entry))
    });
    add.await
}

pub async fn publish(app: App, caller: Caller, operation: PublishRelease) -> Result<Release> {
    caller.require(Permission::ManageSettings)?;
    let NewRelease { component, version, platform, digest, signature } = operation.input.clone();
    releases::validate_version(&version).and(names::identifier("a platform", &platform))?;
    let size = super::files::own(&app, &caller, &digest)?.size;
    if size > MAX_RELEASE_BYTES {
        return Err(Error::too_large(format!("a release is at most {MAX_RELEASE_BYTES} bytes")));
    }
    let start = std::pin::pin!(files::chunks(&app, &digest)?).try_next().await?.unwrap_or_default();
    if let Some(actual) = releases::platform_of(&start).filter(|actual| *actual != platform) {
        return Err(Error::invalid(format!("the file is a program for {actual}, not {platform}")));
    }
    let publish = updates::change(&app, |shelf| {
        let key = shelf
            .keys
            .last()
            .ok_or_else(|| Error::conflict("there is no release key; `drover release keygen` makes one"))?;
        let (public_key, published_by) = (key.public_key.clone(), caller.name.clone());
        let release = Release {
            component,
            version,
            platform,
            digest,
            size,
            signature,
            public_key,
            published_by,
            published_at: now(),
        };
        if !signing::is_signed_release(&release, &key.public_key) {
            return Err(Error::invalid(format!(
                "the signature is not by the release key, {}, or is for another file, version or platform",
                key.public_key
            )));
        }
        let is_same = |other: &mut Release| {
            (other.component, &other.version, &other.platform)
                == (component, &release.version, &release.platform)
        };
        let before = shelf.releases.extract_if(.., is_same).next();
        if before.as_ref().is_some_and(|before| before.digest != release.digest) {
            return Err(Error::conflict(format!(
                "another file has been published as version {}",
                release.version
            )));
        }
        if shelf.releases.len() >= MAX_RELEASES {
            return Err(Error::conflict(format!("there are at most {MAX_RELEASES} releases; remove some")));
        }
        shelf.releases.push(release.clone());
        let entry = caller.did(&operation).change(before.as_ref(), Some(&release));
        Ok((release, entry))
    });
    publish.await
}

pub async fn list(
    app: App,
    caller: Caller,
    ListReleases { cursor, limit }: ListReleases,
) -> Result<Page<Release>> {
    require_sight(&caller)?;
    page(app.directory().stock.shelf.releases.iter().rev(), cursor, limit)
}

pub async fn remove(app: App, caller: Caller, operation: RemoveRelease) -> Result<Release> {
    caller.require(Permission::ManageSettings)?;
    let RemoveRelease { component, version, platform } = &operation;
    let remove = updates::change(&app, |shelf| {
        let is_meant = |release: &mut Release| {
            (&release.component, &release.version, &release.platform) == (component, version, platform)
        };
        let release = shelf
            .releases
            .extract_if(.., is_meant)
            .next()
            .ok_or_else(|| Error::not_found("there is no such release"))?;
        if *component == releases::Component::Agent
            && shelf.desired.as_ref().is_some_and(|desired| desired.version == *version)
        {
            return Err(Error::conflict("it is the desired version"));
        }
        let entry = caller.did(&operation).details(json!({"before": release, "after": null}));
        Ok((release, entry))
    });
    remove.await
}
