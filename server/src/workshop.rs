//! Runs the Processors and Taskers of modules, kept from the scheduler's keys and data.

use std::collections::HashMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use drover_model::modules::ModuleVersion;
use drover_runner::{Installed, Part, Pools, Sandbox, is_installed};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use crate::app::App;
use crate::files;
use crate::stock::Stock;

/// For each version, so that one that hangs holds up no other.
const CALLS_AT_ONCE: usize = 4;
/// After this a result goes to the back of its host's line, so that it holds up no other.
const TURN_TIME: Duration = Duration::from_secs(1);
/// Longer than a pool stays warm, and far shorter than a system keeps temporary files.
const UNPACKED_TIME: Duration = Duration::from_secs(3600);

struct Unpacked {
    module: Arc<Installed>,
    sandbox: Sandbox,
    _folder: TempDir,
}

struct Stall {
    unpacked: OnceCell<Unpacked>,
    turns: Semaphore,
    made_at: Instant,
}

pub struct Workshop {
    /// What no module may read.
    hidden: Vec<PathBuf>,
    /// By digest.
    stalls: Mutex<HashMap<String, Arc<Stall>>>,
    pools: Pools,
}

/// Says what the version needs on this scheduler and does not find.
pub fn missing_runtime(ModuleVersion { manifest, .. }: &ModuleVersion) -> Option<String> {
    (manifest.has_scheduler_parts() && !is_installed(manifest.program())).then(|| {
        format!(
            "the scheduler lacks `{}`, which the Processor or Tasker of {} {} needs",
            manifest.program(),
            manifest.name,
            manifest.version
        )
    })
}

pub fn first_missing_runtime(stock: &Stock) -> Option<String> {
    stock.modules.values().flat_map(|module| module.in_use()).find_map(missing_runtime)
}

impl Workshop {
    pub fn new(hidden: impl Iterator<Item = PathBuf>) -> Self {
        Self {
            hidden: hidden.filter(|path| path.exists()).collect(),
            stalls: Mutex::default(),
            pools: Pools::default(),
        }
    }

    fn stall(&self, digest: &str) -> Arc<Stall> {
        let mut stalls = self.stalls.lock();
        stalls.retain(|_, stall| stall.made_at.elapsed() < UNPACKED_TIME);
        let fresh = || {
            Stall { unpacked: OnceCell::new(), turns: Semaphore::new(CALLS_AT_ONCE), made_at: Instant::now() }
                .into()
        };
        stalls.entry(digest.into()).or_insert_with(fresh).clone()
    }

    async fn unpack(&self, app: &App, version: &ModuleVersion) -> anyhow::Result<Unpacked> {
        let packed = files::whole(app, &version.digest).await?;
        let folder = tempfile::Builder::new().prefix("drover-module-").tempdir()?;
        std::fs::set_permissions(folder.path(), Permissions::from_mode(0o711))?;
        let module = Installed::new(&version.manifest, folder.path().join(crate::keys::random_secret()));
        let into = module.folder.clone();
        tokio::task::spawn_blocking(move || drover_package::unpack(&packed[..], &into)).await??;
        Ok(Unpacked { module, sandbox: Sandbox::new(&self.hidden)?, _folder: folder })
    }

    /// The outer error is the scheduler's own, and the inner one the module's.
    pub async fn call(
        &self,
        app: &App,
        version: &ModuleVersion,
        part: Part<'_>,
    ) -> anyhow::Result<Result<String, String>> {
        let stall = self.stall(&version.digest);
        let Unpacked { module, sandbox, .. } =
            stall.unpacked.get_or_try_init(|| self.unpack(app, version)).await?;
        let _turn = timeout(TURN_TIME, stall.turns.acquire()).await.context("the module is busy")??;
        Ok(self.pools.ask(module, part, Some(sandbox.clone())).await?)
    }
}
