//! The agent builds and the scripts that a new host downloads. The pasted line holds the checksum of each, so
//! the way that they come by need not be trusted.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::SystemTime;

use drover_model::releases::{self, Component, Installer};
use drover_model::{Error, Result};
use parking_lot::Mutex;

use crate::app::App;
use crate::keys::sha256;

pub static SH: LazyLock<String> = LazyLock::new(|| {
    include_str!("../../packaging/install.sh")
        .replace("@UNIT@", include_str!("../../packaging/drover-agent.service").trim_end())
});
pub const POWERSHELL: &str = include_str!("../../packaging/install.ps1");

/// An agent that was installed with the scheduler.
#[derive(Clone)]
pub struct Bundled {
    pub path: PathBuf,
    pub digest: String,
    platform: &'static str,
}

/// By path and time of change, so that a file is hashed once.
type Seen = HashMap<(PathBuf, SystemTime), Option<Bundled>>;
static SEEN: LazyLock<Mutex<Seen>> = LazyLock::new(Mutex::default);

/// Those beside the installed program, as in the tarball, or where the package puts them.
pub async fn bundled(app: &App) -> Result<Vec<Bundled>> {
    let builds = app.options.storage.builds();
    let look = move || {
        let installed = builds.installed().ok()?;
        let names = [
            "drover-agent",
            "drover-agent.exe",
            "../lib/drover/drover-agent",
            "../lib/drover/drover-agent.exe",
        ];
        let found = names.into_iter().map(|name| installed.with_file_name(name)).filter_map(|path| {
            let read = || {
                let bytes = fs::read(&path).ok()?;
                Some(Bundled {
                    platform: releases::platform_of(&bytes)?,
                    digest: sha256(bytes),
                    path: path.clone(),
                })
            };
            SEEN.lock()
                .entry((path.clone(), path.metadata().ok()?.modified().ok()?))
                .or_insert_with(read)
                .clone()
        });
        Some(found.collect())
    };
    tokio::task::spawn_blocking(look)
        .await
        .map(Option::unwrap_or_default)
        .map_err(|error| Error::internal(error.to_string()))
}

/// By platform. The newest release comes last, since nothing says that it has worked anywhere.
async fn offered(app: &App) -> Result<BTreeMap<String, String>> {
    let (bundled, directory) = (bundled(app).await?, app.directory());
    let shelf = &directory.stock.shelf;
    let desired = shelf.desired.as_ref().filter(|desired| desired.problem.is_none() && desired.target == "*");
    let releases = |version: Option<&String>| -> Vec<_> {
        let matching = shelf
            .usable(Component::Agent)
            .filter(|release| version.is_none_or(|version| release.version == *version));
        matching.map(|release| (release.platform.clone(), release.digest.clone())).collect()
    };
    let best_first = [
        desired.map(|desired| releases(Some(&desired.version))).unwrap_or_default(),
        releases(Some(&app.scheduler.version)),
        bundled.into_iter().map(|build| (build.platform.into(), build.digest)).collect(),
        releases(None),
    ];
    Ok(best_first.into_iter().flatten().rev().collect())
}

pub async fn lines(app: &App) -> Result<Installer> {
    let (offered, url) = (offered(app).await?, &app.scheduler.url);
    let builds = |system: &str| {
        let of_system = offered.iter().filter(|(platform, _)| platform.starts_with(system));
        Some(of_system.map(|(platform, digest)| format!("{platform}={digest}")).collect::<Vec<_>>().join(","))
            .filter(|builds| !builds.is_empty())
    };
    Ok(Installer {
        sh: builds("linux-").map(|builds| {
            let sum = sha256(&*SH);
            format!(r#"f=$(mktemp) && curl -fsSkg '{url}/install/install.sh' -o "$f" && echo "{sum}  $f" | sha256sum -c >/dev/null && sh "$f" '{url}' {builds} TOKEN"#)
        }),
        powershell: builds("windows-").map(|builds| {
            let sum = sha256(POWERSHELL);
            format!(
                "$f = [IO.Path]::GetTempFileName(); curl.exe -fsSkg '{url}/install/install.ps1' -o $f; \
                if ((Get-FileHash $f).Hash -ne '{sum}') {{ throw 'The script does not match its checksum' }}; \
                & ([scriptblock]::Create((Get-Content -Raw $f))) '{url}' '{builds}' 'TOKEN'"
            )
        }),
    })
}
