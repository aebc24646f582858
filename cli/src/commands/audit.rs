//! `drover audit`.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use drover_model::audit::{
    AuditEntry, Checkpoint, ExportAudit, ExportFormat, GetAuditKey, GetCheckpoint, ListAudit, Verification,
    Verify, VerifyAudit,
};
use drover_model::{Error, Result, Timestamp, names};

use super::seconds;
use crate::client::{Client, read_file};
use crate::{Outcome, print};

#[derive(Subcommand)]
pub enum Command {
    /// Search the log, newest first
    List {
        #[command(flatten)]
        filter: Filter,
        #[arg(long, default_value = "50")]
        limit: u32,
    },
    /// Write the log, or a signed part of it, to standard output
    Export {
        #[command(flatten)]
        filter: Filter,
        /// jsonl or csv
        #[arg(long, default_value = "jsonl")]
        format: ExportFormat,
    },
    /// Print the public key that verifies checkpoints and exports
    Key,
    /// Print a signed checkpoint, to keep somewhere else
    Checkpoint,
    /// Check the log in the database, or an export, and name the first entry that is wrong
    Verify {
        /// An export to check instead of the database
        #[arg(long)]
        file: Option<PathBuf>,
        /// From `drover audit key`. With it, checking an export needs no scheduler
        #[arg(long, value_name = "FILE", requires = "file")]
        public_key: Option<PathBuf>,
        /// From `drover audit checkpoint`. It exposes a cut tail
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
    },
}

#[derive(Args, serde::Serialize)]
pub struct Filter {
    #[arg(long, value_name = "USER")]
    actor: Option<String>,
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Such as job.create, or job for all that start so
    #[arg(long)]
    action: Option<String>,
    /// Such as ok, refused or failed
    #[arg(long)]
    outcome: Option<String>,
    #[arg(long = "job", value_name = "ID")]
    job_id: Option<String>,
    /// Words that the entry must all hold
    #[arg(long, value_name = "WORDS")]
    text: Option<String>,
    /// A date, an RFC 3339 time, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only entries before this
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// Only entries after this one, oldest first
    #[arg(long, value_name = "SEQ")]
    after_seq: Option<i64>,
}

pub fn moment(text: &str) -> Result<Timestamp> {
    // A bare number would more likely be a year than seconds.
    let ago = seconds(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
    ago.map_or_else(
        || text.parse(),
        |ago| Ok(Timestamp(drover_startup::wall_ms()).plus_seconds(-i64::from(ago))),
    )
}

impl Filter {
    /// Both operations have this filter's fields, under the same names.
    fn into_operation<O: drover_model::Operation>(self) -> O {
        serde_json::from_value(serde_json::json!(self)).expect("the fields are the same")
    }
}

fn gist(entry: &AuditEntry) -> String {
    let details = &entry.details;
    let texts = [
        &details["why"],
        &details["params"]["command"],
        &details["summary"],
        &details["module"],
        &details["name"],
        &details["after"]["name"],
        &details["before"]["name"],
        &details["refusals"][0]["why"],
    ];
    names::shorten(
        texts.iter().find_map(|text| text.as_str().filter(|text| !text.is_empty())).unwrap_or_default(),
        60,
    )
}

fn read_checkpoint(path: &Path) -> Result<Checkpoint> {
    let bytes = read_file(path)?;
    let unreadable = |error| {
        Error::invalid(format!("{} is not what `drover audit checkpoint` prints: {error}", path.display()))
    };
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).map_err(unreadable)
}

impl Command {
    pub fn run(self, client: impl Fn() -> Result<Client>, is_json: bool) -> Outcome {
        match self {
            Self::List { filter, limit } => {
                let client = client()?;
                let entries = client.call(&ListAudit { limit: Some(limit), ..filter.into_operation() })?;
                client.show_table(
                    &entries,
                    ["seq", "at", "actor", "action", "outcome", "host", ""],
                    |entry| {
                        let AuditEntry { seq, at, actor, action, outcome, host, .. } = entry.clone();
                        [
                            seq.to_string(),
                            print::time(at),
                            actor,
                            action,
                            outcome,
                            host.unwrap_or_default(),
                            gist(entry),
                        ]
                    },
                )
            }
            Self::Export { filter, format } => client()?
                .download(&ExportAudit { format: Some(format), ..filter.into_operation() })
                .map(|()| true),
            Self::Key => client()?.call_and_show(GetAuditKey {}, |key| key.public_key.trim_end().into()),
            Self::Checkpoint => client()?
                .call_and_show(GetCheckpoint {}, |checkpoint| serde_json::json!(checkpoint).to_string()),
            Self::Verify { file, public_key, checkpoint } => {
                let checkpoint = checkpoint.as_deref().map(read_checkpoint).transpose()?;
                let verification = match file {
                    None => client()?.call(&VerifyAudit { input: Some(Verify { checkpoint }) })?,
                    Some(path) => {
                        let key = public_key.map_or_else(
                            || Ok(client()?.call(&GetAuditKey {})?.public_key.into_bytes()),
                            |path| crate::client::read_pem(&path),
                        )?;
                        let export = std::fs::File::open(&path).map_err(|error| {
                            Error::invalid(format!("cannot read {}: {error}", path.display()))
                        })?;
                        drover_server::verify_export(BufReader::new(export), &key, checkpoint.as_ref())?
                    }
                };
                if is_json {
                    print::json(&verification)
                } else {
                    print::line(&verdict(&verification))
                }
                Ok(verification.ok)
            }
        }
    }
}

fn verdict(Verification { entries, first_seq, last_seq, problem, seal, .. }: &Verification) -> String {
    match (problem, first_seq.zip(*last_seq)) {
        (Some(problem), _) => format!("FAILED: {problem}"),
        (None, Some((first, last))) => format!("OK: entries {first} to {last} are whole and signed"),
        (None, None) => {
            let seal = seal.clone().unwrap_or_default();
            let given =
                seal["filter"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            let word = |name: &str| seal[name].as_str().unwrap_or_default().to_owned();
            let facts = print::fields([
                ("exported by", word("exported_by")),
                ("exported at", word("exported_at")),
                ("filter", print::joined(given.map(|(name, value)| format!("{name}={value}")))),
                ("limited to some hosts", seal["limited_to_hosts"].to_string()),
            ]);
            format!("OK: the export is as it was signed ({entries} entries)\n{facts}")
        }
    }
}
