//! A backup: the whole database as it stood at one moment, as a gzipped SQLite file, whichever kind it came from.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::Context;
use drover_startup::files;
use drover_store::{Location, Store};
use flate2::{Compression, GzBuilder};

use crate::options::Storage;
use crate::service::console;
use crate::storage;

/// `scratch` is a folder for it alone, with room for a copy. It is gone again when this returns.
pub async fn take(store: &Store, scratch: &Path) -> anyhow::Result<impl Read + Send + use<>> {
    let _ = fs::remove_dir_all(scratch);
    let (path, taken_s) = (files::make_folder(scratch)?.join("backup.db"), crate::now().0 / 1000);
    let copying = async {
        if !store.copy_file(&path).await? {
            let copy = Store::open(&Location::Sqlite(path.clone())).await?;
            let mut transaction = copy.begin().await?;
            storage::copy(store, &mut transaction).await?;
            transaction.commit().await?;
            copy.close().await;
        }
        anyhow::Ok(File::open(&path)?)
    };
    let copy = copying.await;
    fs::remove_dir_all(scratch)?;
    Ok(GzBuilder::new()
        .mtime(taken_s as u32)
        .read(copy.context("cannot copy the database")?, Compression::fast()))
}

/// On a scheduler's machine, whether or not it is running.
pub async fn backup(storage: &Storage, to: &mut File, scratch: &Path) -> anyhow::Result<()> {
    let (store, keys) = storage::open_used(storage).await?;
    let mut transaction = store.begin().await?;
    transaction.record_audit(vec![console::console().entry("console.backup").into_pending(&keys)]).await?;
    transaction.commit().await?;
    Ok(io::copy(&mut take(&store, scratch).await?, to).map(drop)?)
}
