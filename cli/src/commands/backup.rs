//! `drover backup` and `drover restore`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use drover_model::releases::DownloadBackup;
use drover_model::{Error, Result, names};
use drover_server::{Options, Restored, Storage};
use drover_startup::files;

use super::files::failed;
use crate::client::Client;
use crate::{Outcome, block_on, print};

#[derive(Args)]
#[command(
    after_help = "It asks the scheduler's API. With --data, --database or a --config that has one, it reads the database itself."
)]
pub struct Backup {
    file: PathBuf,
    #[command(flatten)]
    options: Box<Options>,
}

#[derive(Args)]
pub struct Restore {
    file: PathBuf,
    #[command(flatten)]
    pub options: Box<Options>,
}

impl Backup {
    /// `None` if it is to ask the API.
    pub fn storage(&self) -> Option<&Storage> {
        Some(&self.options.storage).filter(|storage| storage.data.is_some() || storage.database.is_some())
    }

    pub fn run(self, client: impl Fn() -> Result<Client>, is_json: bool) -> Outcome {
        let (folder, unwritable) = (files::folder_of(&self.file), failed("write", &self.file));
        // A slip of the hand must not replace the database or its key.
        if self.file.exists() {
            return Err(Error::invalid(format!("{} exists; a backup replaces no file", self.file.display())));
        }
        let mut fresh = tempfile::NamedTempFile::new_in(folder).map_err(&unwritable)?;
        match self.storage() {
            Some(storage) => {
                let scratch = tempfile::tempdir_in(folder).map_err(&unwritable)?;
                block_on(drover_server::backup(storage, fresh.as_file_mut(), &scratch.path().join("copy")))?
            }
            None => {
                client()?.receive(&DownloadBackup {}, |bytes| fresh.write_all(bytes).map_err(&unwritable))?
            }
        }
        let size = fresh.as_file().metadata().map_err(&unwritable)?.len();
        files::put_in_place(fresh, &self.file).map_err(&unwritable)?;
        match is_json {
            true => print::json(&serde_json::json!({"file": self.file, "size": size})),
            false => print::line(&format!("Saved {} ({size} bytes).", self.file.display())),
        }
        print::note(
            "The key file, master.key, is not in the backup, and no backup can be restored without it. Keep a copy apart from your backups.",
        );
        Ok(true)
    }
}

fn to_review(report: &Restored) -> String {
    let listed = |what: &str, items: Vec<&String>| {
        (!items.is_empty()).then(|| format!("{what}: {}", names::some_of(items, 20)))
    };
    let lost = format!(
        "{} now lost, as they may have run. `drover job show` gives the hosts of",
        names::count(report.lost_executions, "open execution")
    );
    let points = [
        listed(&lost, report.jobs.iter().collect()),
        listed("Queues that are paused or await approval. Their later steps may have run, so look before you resume", report.queues.iter().collect()),
        listed("Crons that are now paused, for `drover cron resume`", report.crons.iter().collect()),
        listed("The desired version has stopped; set it again if it still holds", report.stopped_desired_version.iter().collect()),
        (report.revoked_join_tokens > 0).then(|| format!("Revoked: {}", names::count(report.revoked_join_tokens, "join token"))),
        Some("Users, tokens, grants and hosts that were removed or revoked since are back. Revoke them again".into()),
        Some("Hosts that enrolled since must enrol again. Jobs, audit entries and idempotency keys from since are gone".into()),
    ];
    points.into_iter().flatten().map(|point| format!("\n- {}", print::plain(&point))).collect()
}

impl Restore {
    pub fn run(self, is_json: bool) -> Outcome {
        let report = block_on(drover_server::restore(&self.options.storage, &self.file))?;
        match is_json {
            true => print::json(&report),
            false => print::line(&format!(
                "Restored the backup of {}. To review:{}",
                print::time(report.taken_at),
                to_review(&report)
            )),
        }
        let key_file = self.options.storage.key_file();
        print::note(&format!(
            "Start the scheduler with the key file {}, and go on keeping that apart from your backups.",
            key_file.display()
        ));
        Ok(true)
    }
}
