//! `drover release`: keys and builds. The private key is used here, and is sent nowhere.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use drover_model::releases::{
    self, AddReleaseKey, Component, ListReleaseKeys, ListReleases, NewRelease, NewReleaseKey, PublishRelease,
    Release, ReleaseKey, RemoveRelease,
};
use drover_model::{Error, Page, Result};
use drover_startup::files;
use drover_update::signing::{self, SigningKey};
use ring::rand::{SystemRandom, generate};

use super::files::{failed, upload};
use super::{read_text, rollouts};
use crate::client::Client;
use crate::{Outcome, print};

#[derive(Subcommand)]
pub enum Command {
    /// Make a release key, and register its public half if there is none yet
    Keygen { keyfile: PathBuf },
    /// Replace the release key. Releases of the old one must be published again
    Rotate {
        new_keyfile: PathBuf,
        /// The present key
        #[arg(long, value_name = "KEYFILE")]
        key: PathBuf,
    },
    /// List the release keys; the last is in use
    Keys,
    /// Sign a build and publish it
    Publish {
        binary: PathBuf,
        /// agent or server
        #[arg(long)]
        component: Component,
        /// What the build prints for --version
        #[arg(long, value_name = "V")]
        version: String,
        #[arg(long, value_name = "KEYFILE")]
        key: PathBuf,
        /// Such as linux-x86_64 or windows-x86_64 [default: what the file is for]
        #[arg(long, value_name = "P")]
        platform: Option<String>,
    },
    /// List the releases
    List,
    /// Withdraw a release
    Rm { component: Component, version: String, platform: String },
    #[command(flatten)]
    Rollouts(rollouts::Command),
}

fn read_key(path: &Path) -> Result<SigningKey> {
    let seed = hex::decode(read_text(path)?.trim()).ok();
    seed.and_then(|seed| SigningKey::from_seed(&seed).ok()).ok_or_else(|| {
        Error::invalid(format!("{} is not a release key, which is 64 hex digits", path.display()))
    })
}

fn keys(client: &Client) -> Result<Page<ReleaseKey>> {
    client.all(|cursor, limit| ListReleaseKeys { cursor, limit })
}

/// Returns the public key that is in use.
fn register_if_first(client: &Client, key: &SigningKey) -> Result<String> {
    let input = NewReleaseKey { public_key: key.public_key(), signature: None };
    Ok(keys(client)?.items.pop().map_or_else(|| client.call(&AddReleaseKey { input }), Ok)?.public_key)
}

fn keygen(client: Result<Client>, path: &Path, is_json: bool) -> Outcome {
    let seed = generate::<[u8; 32]>(&SystemRandom::new())
        .map_err(|_| Error::internal("the system has no randomness"))?;
    let mut file =
        files::private().write(true).create_new(true).open(path).map_err(failed("create", path))?;
    writeln!(file, "{}", hex::encode(seed.expose()))
        .and_then(|()| file.sync_all())
        .map_err(failed("write", path))?;
    let key = read_key(path)?;
    print::note(&format!(
        "Keep {} safe, and off the schedulers. Without it no host can be updated.",
        path.display()
    ));
    let in_use = client.and_then(|client| register_if_first(&client, &key));
    let is_registered = in_use.as_ref().is_ok_and(|in_use| *in_use == key.public_key());
    match is_json {
        true => {
            print::json(&serde_json::json!({"public_key": key.public_key(), "registered": is_registered}))
        }
        false => print::line(&key.public_key()),
    }
    match &in_use {
        _ if is_registered => {}
        Ok(_) => print::note(
            "The scheduler has a release key already; `drover release rotate` replaces it with this one.",
        ),
        Err(error) => print::note(&format!(
            "It is not registered yet ({error}); the first `drover release publish` does that."
        )),
    }
    Ok(in_use.is_ok())
}

fn platform_of(binary: &Path) -> Result<String> {
    let mut start = Vec::new();
    std::fs::File::open(binary)
        .and_then(|file| file.take(4096).read_to_end(&mut start))
        .map_err(failed("read", binary))?;
    Ok(releases::platform_of(&start).map_or_else(drover_update::own_platform, Into::into))
}

fn name(Release { component, version, platform, .. }: &Release) -> String {
    format!("{component} {version} for {platform}")
}

impl Command {
    pub fn run(self, client: impl Fn() -> Result<Client>, is_json: bool) -> Outcome {
        match self {
            Self::Keygen { keyfile } => keygen(client(), &keyfile, is_json),
            Self::Rotate { new_keyfile, key } => {
                let public_key = read_key(&new_keyfile)?.public_key();
                let signature = Some(read_key(&key)?.sign(&signing::of_new_key(&public_key)));
                client()?
                    .call_and_show(AddReleaseKey { input: NewReleaseKey { public_key, signature } }, |key| {
                        format!("The release key is now {}.", key.public_key)
                    })
            }
            Self::Keys => client().and_then(|client| {
                client.show_table(&keys(&client)?, ["key", "added", "by"], |key| {
                    [key.public_key.clone(), print::time(key.added_at), key.added_by.clone()]
                })
            }),
            Self::Publish { binary, component, version, key, platform } => {
                releases::validate_version(&version)?;
                let (client, key, platform) =
                    (client()?, read_key(&key)?, platform.map_or_else(|| platform_of(&binary), Ok)?);
                let in_use = register_if_first(&client, &key)?;
                if in_use != key.public_key() {
                    return Err(Error::invalid(format!(
                        "the signature would be refused: the release key is {in_use}, and this is another"
                    )));
                }
                let digest = upload(&client, &binary, false)?.digest;
                let signature = key.sign(&signing::of_release(component, &version, &platform, &digest));
                let input = NewRelease { component, version, platform, digest, signature };
                client.call_and_show(PublishRelease { input }, |release| {
                    format!("Published {}.", name(release))
                })
            }
            Self::List => {
                let client = client()?;
                let (releases, in_use) = (
                    client.all(|cursor, limit| ListReleases { cursor, limit })?,
                    keys(&client)?.items.pop().unwrap_or_default(),
                );
                client.show_table(
                    &releases,
                    ["component", "version", "platform", "bytes", "published", "by", ""],
                    |release| {
                        let Release {
                            component,
                            version,
                            platform,
                            size,
                            published_at,
                            published_by,
                            public_key,
                            ..
                        } = release.clone();
                        let warning =
                            if public_key == in_use.public_key { "" } else { "its key has been replaced" };
                        [
                            component.to_string(),
                            version,
                            platform,
                            size.to_string(),
                            print::time(published_at),
                            published_by,
                            warning.into(),
                        ]
                    },
                )
            }
            Self::Rm { component, version, platform } => client()?
                .call_and_show(RemoveRelease { component, version, platform }, |release| {
                    format!("Withdrew {}.", name(release))
                }),
            Self::Rollouts(command) => command.run(&client()?),
        }
    }
}
