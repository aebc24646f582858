//! The modules that this host has fetched, each unpacked in a folder named by its checksum.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use drover_runner::Installed;
use drover_schema::Blob;
use drover_update::checksum;
use parking_lot::Mutex;

use super::transfer::Uplink;

const FOLDER: &str = "modules";
/// Besides those in use.
const KEPT_PACKAGES: usize = 20;
const KEPT_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Default)]
pub struct Cache {
    in_use: Mutex<HashMap<String, Weak<Installed>>>,
    /// The digests that this host's own crons need, link or no link.
    pub pinned: Mutex<HashSet<String>>,
    fetching: tokio::sync::Mutex<()>,
}

impl Cache {
    pub async fn install(&self, package: &Blob, uplink: &Uplink) -> anyhow::Result<Arc<Installed>> {
        let digest = &package.digest;
        if let Some(installed) = self.in_use.lock().get(digest).and_then(Weak::upgrade) {
            return Ok(installed);
        }
        ensure!(checksum::is_well_formed(digest), "the package has no proper checksum");
        let folder = std::path::absolute(Path::new(FOLDER).join(digest))?;
        if !folder.exists() {
            let _alone = self.fetching.lock().await;
            if !folder.exists() {
                self.prune();
                fetch(package, folder.clone(), uplink).await?;
            }
        }
        let _ = File::open(&folder).and_then(|folder| folder.set_modified(SystemTime::now()));
        // From the package itself, since its checksum is all that a host's own list can pin.
        let manifest =
            drover_package::parse_manifest(&fs::read_to_string(folder.join(drover_package::MANIFEST))?)?;
        let installed = Installed::new(&manifest, folder);
        let mut in_use = self.in_use.lock();
        let installed = in_use.get(digest).and_then(Weak::upgrade).unwrap_or(installed);
        in_use.insert(digest.clone(), Arc::downgrade(&installed));
        Ok(installed)
    }

    fn prune(&self) {
        let (mut in_use, pinned) = (self.in_use.lock(), self.pinned.lock());
        in_use.retain(|_, installed| installed.strong_count() > 0);
        let is_spare = |entry: &fs::DirEntry| {
            entry.file_name().to_str().is_none_or(|name| !in_use.contains_key(name) && !pinned.contains(name))
        };
        let spares = fs::read_dir(FOLDER).into_iter().flatten().flatten().filter(is_spare);
        let mut by_age: Vec<_> = spares
            .filter_map(|entry| {
                Some((entry.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default(), entry.path()))
            })
            .collect();
        by_age.sort();
        for (_, (_, folder)) in
            by_age.iter().enumerate().filter(|(rank, (age, _))| *rank >= KEPT_PACKAGES || *age > KEPT_TIME)
        {
            // Renamed first, so that half of a package is never taken for all of it.
            let doomed = folder.with_extension("old");
            let _ = fs::rename(folder, &doomed).and_then(|()| fs::remove_dir_all(doomed));
        }
    }
}

async fn fetch(blob: &Blob, folder: PathBuf, uplink: &Uplink) -> anyhow::Result<()> {
    // Other users must reach the packages. All else in the data folder is private by its own mode.
    fs::create_dir_all(FOLDER)?;
    [".", FOLDER].iter().try_for_each(|folder| drover_startup::files::set_mode(folder, 0o711))?;
    let mut file = tempfile::tempfile_in(FOLDER)?;
    checksum::receive(uplink.fetch(blob), &mut file, &blob.digest).await?;
    file.rewind()?;
    // An earlier fetch that was given up may still have got there first.
    let unpack = move || {
        drover_package::unpack(file, &folder)
            .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })
    };
    Ok(tokio::task::spawn_blocking(unpack).await??)
}
