//! `drover secret`.

use std::io::IsTerminal;

use clap::Subcommand;
use drover_model::Error;
use drover_model::secrets::{ListSecrets, RemoveSecret, SecretSpec, SetSecret};

use super::read_text;
use crate::client::Client;
use crate::{Outcome, print};

#[derive(Subcommand)]
pub enum Command {
    /// Make or replace a secret. Its value is standard input, less one line ending
    Set {
        name: String,
        /// The only hosts that may be given it: a target of names and labels
        #[arg(long, value_name = "TARGET")]
        hosts: String,
    },
    /// List secrets, without their values
    List,
    /// Remove a secret
    Rm { name: String },
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Set { name, hosts } => {
                let text = match std::io::stdin().is_terminal() {
                    true => rpassword::prompt_password("Value: ")
                        .map_err(|error| Error::invalid(format!("cannot read the value: {error}")))?,
                    false => read_text("-".as_ref())?,
                };
                let value = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).into();
                client.call_and_show(SetSecret { name, input: SecretSpec { value, hosts } }, |secret| {
                    format!("Set {} for {}", secret.name, secret.hosts)
                })
            }
            Self::List => client.show_table(
                &client.all(|cursor, limit| ListSecrets { cursor, limit })?,
                ["name", "hosts", "set", "by"],
                |secret| {
                    [
                        secret.name.clone(),
                        secret.hosts.clone(),
                        print::time(secret.set_at),
                        secret.set_by.clone(),
                    ]
                },
            ),
            Self::Rm { name } => {
                client.call_and_show(RemoveSecret { name }, |secret| format!("Removed {}", secret.name))
            }
        }
    }
}
