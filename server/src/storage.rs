//! Opening the database, and moving what is in it from SQLite to PostgreSQL.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use drover_startup::{Reserve, files};
use drover_store::audit::PendingEntry;
use drover_store::cluster::Presence;
use drover_store::{Location, Store, StoreError, Transaction};
use serde_json::json;

use crate::audit::search;
use crate::keys::Keys;
use crate::options::Storage;
use crate::service::console;

/// The database takes a moment to notice that a scheduler has been killed.
const CLAIM_TIME: Duration = Duration::from_secs(3);

const RESERVE_BYTES: u64 = 64 << 20;
pub const NO_ROOM: &str = "the scheduler's disk is full, or nearly; nothing starts until there is room";

fn moved(database: &Path) -> PathBuf {
    database.with_extension("db.moved")
}

pub fn lock(folder: &Path) -> anyhow::Result<File> {
    files::try_lock(&folder.join("server.lock"))?
        .with_context(|| format!("another scheduler is running on {}", folder.display()))
}

pub async fn open(storage: &Storage) -> anyhow::Result<(Store, Keys)> {
    let location = storage.location()?;
    if let Location::Sqlite(path) = &location {
        ensure!(
            path.exists() || !moved(path).exists(),
            "this folder's database has been moved to PostgreSQL; give --database"
        );
        // SQLite would make it readable by all, and gives its log the same mode.
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .with_context(|| format!("cannot open {}", path.display()))?;
    }
    let mut store = Store::open(&location).await.context("cannot open the database")?;
    if let Location::Sqlite(path) = &location {
        store = store.with_reserve(
            Reserve::open(files::folder_of(path), RESERVE_BYTES).context("cannot set room aside")?,
        );
    }
    unlock(&store, storage).await
}

pub async fn unlock(store: &Store, storage: &Storage) -> anyhow::Result<(Store, Keys)> {
    let keys = Keys::load_or_create(store, &storage.key_file()).await?;
    Ok((store.keyed(&keys.document_secret), keys))
}

/// Refuses what can wait, so that cancels, revocations and short results still have room.
pub fn require_room(lacks_room: bool) -> drover_model::Result<()> {
    if lacks_room { Err(drover_model::Error::unavailable(NO_ROOM)) } else { Ok(()) }
}

/// For a tool, which must not make a database or a key where the options point to none.
pub async fn open_used(storage: &Storage) -> anyhow::Result<(Store, Keys)> {
    let needed = [Some(storage.key_file()), storage.database.is_none().then(|| storage.sqlite_file())];
    if let Some(missing) = needed.into_iter().flatten().find(|path| !path.exists()) {
        anyhow::bail!(
            "{} does not exist; give the scheduler's --data, --key-file and --database",
            missing.display()
        );
    }
    let store = Store::open(&storage.location()?).await.context("cannot open the database")?;
    ensure!(!store.read().await?.is_unused().await?, "no scheduler has used that database");
    unlock(&store, storage).await
}

/// Returns how many rows it copied.
pub async fn copy(source: &Store, target: &mut Transaction) -> drover_store::Result<usize> {
    source.require_known().await?;
    let index = |entry: &str| search::index(entry).map(|(_, indexing)| indexing).unwrap_or_default();
    target.copy_from(&mut *source.snapshot().await?, index).await
}

/// Copies all into `storage.database`, with the audit entry that is made from the number of rows.
pub async fn fill_empty(
    storage: &Storage,
    source: &Store,
    entry: impl FnOnce(usize) -> Option<PendingEntry>,
) -> anyhow::Result<usize> {
    let target = Store::open(&storage.location()?).await.context("cannot open the PostgreSQL database")?;
    let _presence = claim(&target, false).await?;
    let mut transaction = target.begin().await?;
    ensure!(transaction.is_unused().await?, "a scheduler has used that database already; give an empty one");
    let rows = copy(source, &mut transaction).await?;
    transaction.record_audit(entry(rows).into_iter().collect()).await?;
    transaction.commit().await?;
    Ok(rows)
}

pub async fn claim(store: &Store, is_shared: bool) -> drover_store::Result<Option<Presence>> {
    let began = Instant::now();
    loop {
        match store.claim(is_shared).await {
            Err(StoreError::InUse(_)) if began.elapsed() < CLAIM_TIME => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            outcome => return outcome,
        }
    }
}

/// Copies the data folder's database into `storage.database`, all or nothing. Returns how many rows that was.
pub async fn migrate(storage: &Storage) -> anyhow::Result<usize> {
    ensure!(storage.database.is_some(), "give the PostgreSQL database to move to, with --database");
    let (origin, path) = (Storage { database: None, ..storage.clone() }, storage.sqlite_file());
    ensure!(path.exists(), "{} does not exist; give the scheduler's --data", path.display());
    let _lock = lock(&storage.folder()).context("stop the scheduler first")?;
    let (source, keys) = open_used(&origin).await?;
    let entry = |rows| {
        Some(console::console().entry("console.migrate").details(json!({"rows": rows})).into_pending(&keys))
    };
    let rows = fill_empty(storage, &source, entry).await?;
    source.close().await;
    // A scheduler that started on the old copy would fire every cron a second time.
    std::fs::rename(&path, moved(&path))
        .with_context(|| format!("the copy is made, but {} cannot be renamed", path.display()))?;
    Ok(rows)
}
