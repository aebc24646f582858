//! Which release suits a machine, and the two things that go on unattended: the desired version of agents, and
//! the rollout to schedulers.

pub mod desired;
pub mod schedulers;

use drover_model::releases::{Component, Release};
use drover_model::target::Target;
use drover_model::{Error, Result, names};
use drover_schema::ReleaseKey;
use drover_store::releases::Shelf;

use crate::app::App;
use crate::audit::Entry;
use crate::fleet::Host;

/// Commits what `edit` makes of the shelf, with the entry that it returns.
pub async fn change<T>(app: &App, edit: impl FnOnce(&mut Shelf) -> Result<(T, Entry)>) -> Result<T> {
    let mut change = app.change_directory().await?;
    let mut shelf = (*change.before.stock.shelf).clone();
    let (outcome, entry) = edit(&mut shelf)?;
    // An upload may have been pruned since it was looked at.
    let added = shelf.releases.last().filter(|release| !change.before.stock.shelf.releases.contains(release));
    added.map(|release| change.before.stock.file(&release.digest)).transpose()?;
    change.transaction.put(&shelf).await?;
    change.commit(app, entry).await.map(|()| outcome)
}

pub fn chain(shelf: &Shelf) -> Vec<ReleaseKey> {
    let links = shelf.keys.iter().cloned();
    links
        .map(|key| ReleaseKey { public_key: key.public_key, signature: key.signature.unwrap_or_default() })
        .collect()
}

/// With no platform, any will do.
pub fn find<'a>(
    shelf: &'a Shelf,
    component: Component,
    version: &str,
    platform: Option<&str>,
) -> Result<&'a Release> {
    let fits = |release: &&Release| {
        release.component == component
            && release.version == version
            && platform.is_none_or(|platform| release.platform == platform)
    };
    shelf.usable(component).find(fits).ok_or_else(|| {
        let what = format!(
            "{component} release {version}{}",
            platform.map(|platform| format!(" for {}", names::shorten(platform, 80))).unwrap_or_default()
        );
        Error::invalid(match shelf.releases.iter().find(fits) {
            Some(_) => format!("the {what} was signed by a key that has been replaced; publish it again"),
            None => format!("there is no {what}"),
        })
    })
}

pub fn release_for<'a>(shelf: &'a Shelf, version: &str, host: &Host) -> Result<&'a Release> {
    let found = find(shelf, Component::Agent, version, host.platform().as_deref());
    found.map_err(|error| Error::invalid(format!("{error}, which {} needs", host.record.name)))
}

pub fn check_rollout(shelf: &Shelf, version: &str, hosts: &[&Host]) -> Result<()> {
    hosts.iter().try_for_each(|host| release_for(shelf, version, host).map(drop))?;
    let Some(desired) =
        shelf.desired.as_ref().filter(|desired| desired.version != version && desired.problem.is_none())
    else {
        return Ok(());
    };
    let target: Target = desired.target.parse()?;
    match names::some_of(
        hosts.iter().filter(|host| target.matches(host.candidate())).map(|host| &host.record.name),
        5,
    ) {
        kept if kept.is_empty() => Ok(()),
        kept => Err(Error::conflict(format!(
            "{kept} would be brought back to the desired version, {}; change that or its target first",
            desired.version
        ))),
    }
}
