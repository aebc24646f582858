//! `drover put`, `drover get` and `drover upload`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use drover_model::files::{DownloadFile, File, GetFile, MAX_FILE_BYTES, separators};
use drover_model::jobs::{CreateJob, ExecutionState, GET, GetJob, JobSpec, PUT};
use drover_model::{Error, ErrorKind, Result};
use drover_update::checksum;
use ring::digest;

use super::key_or_fresh;
use super::run::{JobOptions, Tuning};
use crate::client::Client;
use crate::{Outcome, print, watch};

#[derive(Args)]
pub struct Put {
    target: String,
    local: PathBuf,
    /// An absolute path. If it ends in /, the file keeps its name
    remote: String,
    /// Octal [default: that of the file that it replaces, or else of the local file]
    #[arg(long)]
    mode: Option<String>,
    /// [default: that of the file that it replaces, or else the job's user]
    #[arg(long, value_name = "USER[:GROUP]")]
    owner: Option<String>,
    #[command(flatten)]
    options: JobOptions,
}

#[derive(Args)]
pub struct Get {
    target: String,
    /// An absolute path
    remote: String,
    dir: PathBuf,
    #[command(flatten)]
    tuning: Tuning,
}

/// Shows on a terminal how much has been read.
struct Shown {
    file: fs::File,
    read: u64,
    size: u64,
}

impl Read for Shown {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, before) = (self.file.read(buffer)?, self.read >> 24);
        self.read += count as u64;
        if self.read >> 24 != before {
            print::progress(&format!("uploading: {} MiB of {}", self.read >> 20, self.size >> 20));
        }
        Ok(count)
    }
}

pub fn failed(doing: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::invalid(format!("cannot {doing} {}: {error}", path.display()))
}

fn digest_of(file: &mut fs::File) -> io::Result<String> {
    let digest = checksum::of(&mut *file)?;
    file.rewind().map(|()| digest)
}

/// Sends nothing if the scheduler has it already, unless `renews` is to restart the time for which it is kept.
pub fn upload(client: &Client, path: &Path, renews: bool) -> Result<File> {
    let metadata = fs::metadata(path).map_err(failed("read", path))?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(Error::invalid(format!(
            "{} is not a plain file of up to {MAX_FILE_BYTES} bytes",
            path.display()
        )));
    }
    let mut file = fs::File::open(path).map_err(failed("read", path))?;
    let digest = digest_of(&mut file).map_err(failed("read", path))?;
    match client.call(&GetFile { digest: digest.clone() }) {
        Ok(known) if !renews => return Ok(known),
        Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let stored = client.upload(&mut Shown { file, read: 0, size: metadata.len() });
    print::progress("");
    match stored? {
        stored if stored.digest == digest => Ok(stored),
        _ => Err(Error::conflict(format!("{} changed while it was being sent", path.display()))),
    }
}

pub fn show_upload(client: &Client, path: &Path) -> Outcome {
    client.show(&upload(client, path, true)?, |file| file.digest.clone())
}

impl Put {
    pub fn run(self, client: &Client) -> Outcome {
        let Self { target, local, mut remote, mode, owner, options } = self;
        if remote.ends_with(separators(&remote)) {
            remote += &local.file_name().unwrap_or_default().to_string_lossy();
        }
        let own_mode = fs::metadata(&local).map_err(failed("read", &local))?.permissions().mode() & 0o777;
        let given = [
            ("path", Some(remote)),
            ("digest", Some(String::new())),
            ("mode", mode),
            ("owner", owner),
            ("new_mode", Some(format!("{own_mode:03o}"))),
        ];
        let mut params: BTreeMap<String, String> =
            given.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        drover_model::files::validate(PUT, &params)?;
        params.insert("digest".into(), upload(client, &local, false)?.digest);
        options.submit(client, target, PUT.into(), params)
    }
}

impl Get {
    pub fn run(self, client: &Client) -> Outcome {
        let Self { target, remote, dir, tuning } = self;
        let name = remote
            .rsplit(separators(&remote))
            .next()
            .and_then(|name| Path::new(name).file_name())
            .ok_or_else(|| Error::invalid("REMOTE must name a file"))?;
        let params = Some([("path".into(), remote.clone())].into());
        let input = tuning.applied_to(JobSpec {
            target,
            module: GET.into(),
            params,
            reason: client.reason.clone(),
            ..JobSpec::default()
        })?;
        input.validate()?;
        fs::create_dir_all(&dir).map_err(failed("make", &dir))?;
        let job = client.call_patiently(
            &CreateJob { input, wait: watch::WAIT_S, idempotency_key: key_or_fresh(None) },
            false,
        )?;
        let id = job.id.clone();
        let has_succeeded = watch::to_end(client, job, false)?;
        let job = client.call(&GetJob { id: id.clone(), wait: None, brief: None })?;
        for execution in watch::executions(client, &job)?
            .into_iter()
            .filter(|execution| execution.state == ExecutionState::Succeeded)
        {
            drover_model::names::host(&execution.host)?;
            let folder = dir.join(&execution.host);
            let path = folder.join(name);
            let mut fresh = fs::create_dir_all(&folder)
                .and_then(|()| tempfile::NamedTempFile::new_in(&folder))
                .map_err(failed("write", &path))?;
            let mut hasher = digest::Context::new(&digest::SHA256);
            client.receive(&DownloadFile { id: id.clone(), host: execution.host }, |bytes| {
                hasher.update(bytes);
                fresh.write_all(bytes).map_err(failed("write", &path))
            })?;
            if execution.result.unwrap_or_default()["digest"] != hex::encode(hasher.finish()) {
                return Err(Error::internal(format!(
                    "what arrived for {} does not match its checksum",
                    path.display()
                )));
            }
            drover_startup::files::put_in_place(fresh, &path).map_err(failed("write", &path))?;
            print::note(&format!("Saved {}", path.display()));
        }
        Ok(has_succeeded)
    }
}
