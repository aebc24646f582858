//! `drover login` and what it remembers.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use clap::Args;
use drover_model::access::{Credentials, GetMe, SignIn, SignOut};
use drover_model::{Error, ErrorKind, Result};
use drover_startup::files;
use serde::{Deserialize, Serialize};

use crate::Outcome;
use crate::client::{Client, choose_url, variable};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub url: String,
    pub token: String,
    pub ca: Option<PathBuf>,
}

fn folder() -> PathBuf {
    variable("XDG_CONFIG_HOME")
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".config"), PathBuf::from)
        .join("drover")
}

fn file() -> PathBuf {
    folder().join("login.json")
}

impl Saved {
    pub fn load() -> Result<Option<Self>> {
        let read = || {
            anyhow::Ok(
                files::read_if_present(&file())?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?,
            )
        };
        read().map_err(|error| Error::invalid(format!("cannot use {}: {error:#}", file().display())))
    }
}

/// Asks without echo on a terminal, and otherwise reads a line. Never an argument, which others can see.
pub fn read_secret(prompt: &str) -> Result<String> {
    let secret = if stdin().is_terminal() {
        rpassword::prompt_password(prompt)
    } else {
        stdin()
            .lines()
            .next()
            .unwrap_or(Ok(String::new()))
            .map(|line| line.trim_start_matches('\u{feff}').into())
    };
    secret.map_err(|error| {
        Error::invalid(format!("cannot read the {}: {error}", prompt.trim_end_matches(": ").to_lowercase()))
    })
}

#[derive(Args)]
pub struct Login {
    /// The scheduler [default: DROVER_URL, the last one, or http://127.0.0.1:8420]
    url: Option<String>,
    /// Sign in with this user's password. Without it, you are asked for an API token
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The scheduler's ca.pem, if its certificate is from Drover's own CA
    #[arg(long, env = "DROVER_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Login {
    pub fn run(self, is_json: bool) -> Outcome {
        let saved = Saved::load().unwrap_or_default();
        let url = choose_url(self.url, saved.as_ref());
        let ca = self
            .ca
            .and_then(|path| std::path::absolute(path).ok())
            .or(saved.filter(|saved| saved.url == url).and_then(|saved| saved.ca));
        let client = |token| Client::new(url.clone(), token, ca.as_deref(), is_json);
        let token = match self.user {
            Some(name) => {
                let input = Credentials {
                    name: Some(name),
                    password: Some(read_secret("Password: ")?),
                    ..Credentials::default()
                };
                client(None)?.call(&SignIn { input })?.token.unwrap_or_default()
            }
            None => read_secret("API token: ")?.trim().to_owned(),
        };
        let client = client(Some(token.clone()))?;
        let me = client.call(&GetMe {})?;
        let save = || {
            files::make_folder(&folder())?;
            anyhow::Ok(files::write_private(&file(), &serde_json::to_vec(&Saved { url, token, ca })?)?)
        };
        save().map_err(|error| Error::internal(format!("cannot write {}: {error:#}", file().display())))?;
        if crate::client::variable("DROVER_TOKEN").is_some() {
            crate::print::note(
                "DROVER_TOKEN is set, and is used instead of this session until you unset it.",
            );
        }
        client.show(&me, |me| format!("Signed in to {} as {}", client.url, me.user.name))
    }
}

pub fn logout(is_json: bool) -> Outcome {
    let Saved { url, token, ca } = Saved::load()?.ok_or_else(|| Error::invalid("you are not signed in"))?;
    let client = Client::new(url, Some(token), ca.as_deref(), is_json)?;
    let ended = match client.call(&SignOut {}) {
        // It had already ended, or is an API token, which is only forgotten.
        Err(error) if matches!(error.kind, ErrorKind::Unauthenticated | ErrorKind::Conflict) => Ok(None),
        outcome => outcome.map(Some),
    };
    std::fs::remove_file(file())
        .map_err(|error| Error::internal(format!("cannot remove {}: {error}", file().display())))?;
    client.show(&ended?, |_| "Signed out".into())
}
