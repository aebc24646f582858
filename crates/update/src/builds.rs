//! The builds in a data folder, and the one file that says which of them runs.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use drover_model::releases::Component;
use drover_startup::files;
use futures_util::Stream;
use serde::{Deserialize, Serialize};

use crate::checksum;

const STATE: &str = "update.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub version: String,
    pub digest: String,
}

/// A build to be tried at the next start.
#[derive(Clone, Serialize, Deserialize)]
pub struct Candidate {
    pub build: Build,
    pub within_s: u32,
    /// Names this attempt, so that an old failure is not taken for its own.
    pub attempt: String,
}

/// The installed program reads this however old it is, so fields may be added but never changed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    /// The version and the path of the installed program, when it last wrote this.
    pub installed: Option<(String, PathBuf)>,
    pub current: Option<Build>,
    pub candidate: Option<Candidate>,
    /// The last attempt that failed, and why.
    pub failure: Option<(String, String)>,
}

#[derive(Clone)]
pub struct Builds {
    data: PathBuf,
    pub(crate) name: &'static str,
    lock: PathBuf,
}

impl Builds {
    /// `data` is absolute.
    pub fn new(data: &Path, component: Component) -> Self {
        Self { data: data.into(), name: component.program(), lock: data.join(format!("{component}.lock")) }
    }

    pub(crate) fn is_unused(&self) -> bool {
        !matches!(files::try_lock(&self.lock), Ok(None))
    }

    pub fn folder(&self) -> PathBuf {
        self.data.join("builds")
    }

    pub(crate) fn path(&self, digest: &str) -> PathBuf {
        self.folder().join(digest).join(format!("{}{}", self.name, std::env::consts::EXE_SUFFIX))
    }

    /// A file that cannot be read must not keep the installed program from starting.
    pub(crate) fn state(&self) -> State {
        // Or the scheduler's user could name a program for root to run, by way of `sudo drover backup`.
        if !drover_startup::os::is_own(&self.data.join(STATE)) {
            return State::default();
        }
        let read = || {
            files::read_if_present(&self.data.join(STATE))?
                .map_or(Ok(State::default()), |text| anyhow::Ok(serde_json::from_slice(&text)?))
        };
        read().inspect_err(|error| tracing::warn!("ignoring {STATE}: {error:#}")).unwrap_or_default()
    }

    pub(crate) fn save(&self, state: &State) -> anyhow::Result<()> {
        files::write_private(&self.data.join(STATE), &serde_json::to_vec_pretty(state)?)
            .with_context(|| format!("cannot write {STATE}"))
    }

    /// The path of the program that started this one, or else of this one.
    pub fn installed(&self) -> io::Result<PathBuf> {
        let own = std::env::current_exe()?;
        Ok(self.state().installed.filter(|_| own.starts_with(self.folder())).map_or(own, |(_, path)| path))
    }

    pub fn failure(&self) -> Option<(String, String)> {
        self.state().failure
    }

    /// For `launch` to try, once this program has restarted.
    pub fn propose(&self, candidate: Candidate) -> anyhow::Result<()> {
        self.save(&State { candidate: Some(candidate), ..self.state() })
    }

    /// Whether the build is here, and has the bytes that were signed.
    pub(crate) fn is_whole(&self, wanted: &str) -> bool {
        File::open(self.path(wanted)).and_then(checksum::of).is_ok_and(|found| found == wanted)
    }

    /// Stores a build. It is in place only if it is whole and matches its checksum.
    pub async fn stage(
        &self,
        wanted: &str,
        chunks: impl Stream<Item = anyhow::Result<Vec<u8>>>,
    ) -> anyhow::Result<()> {
        ensure!(checksum::is_well_formed(wanted), "the release has no proper checksum");
        let (builds, digest, path) = (self.clone(), wanted.to_owned(), self.path(wanted));
        if tokio::task::spawn_blocking(move || builds.is_whole(&digest)).await? {
            return Ok(());
        }
        fs::create_dir_all(files::folder_of(&path))?;
        let mut file = tempfile::NamedTempFile::new_in(files::folder_of(&path))?;
        checksum::receive(chunks, &mut file, wanted).await?;
        // The helper of `put` and `get` is this program, run as any user.
        files::set_mode(file.path(), 0o755)?;
        let folder = self.folder();
        let finish = move || files::put_in_place(file, &path).and_then(|()| files::sync_folder(&folder));
        Ok(tokio::task::spawn_blocking(finish).await??)
    }

    /// Deletes all others. One that Windows will not delete, because a keeper still runs from it, goes next time.
    pub(crate) fn keep_only(&self, kept: [&Option<Build>; 2]) {
        for entry in fs::read_dir(self.folder()).into_iter().flatten().flatten() {
            if kept.iter().copied().flatten().all(|build| entry.file_name() != *build.digest) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bytes_that_do_not_match_their_checksum_are_never_in_place() {
        let data = tempfile::tempdir().unwrap();
        let (builds, wanted) =
            (Builds::new(data.path(), Component::Agent), checksum::of(&b"right"[..]).unwrap());
        let chunks = |bytes: &[u8]| futures_util::stream::iter([Ok(bytes.to_vec())]);
        assert!(
            builds.stage(&wanted, chunks(b"wrong")).await.unwrap_err().to_string().contains("does not match")
        );
        assert_eq!(fs::read_dir(builds.folder().join(&wanted)).unwrap().count(), 0);
        builds.stage(&wanted, chunks(b"right")).await.unwrap();
        assert_eq!(fs::read(builds.path(&wanted)).unwrap(), b"right");
    }
}
