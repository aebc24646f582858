//! `drover hosts`, `drover host` and `drover join-token`.

use clap::{Args, Subcommand};
use drover_model::hosts::{
    AcceptHost, CreateJoinToken, GetHost, Host, HostChange, ListHosts, ListJoinTokens, NewJoinToken,
    RemoveHost, RevokeHost, RevokeJoinToken, UpdateHost,
};
use drover_model::overview::GetHostIndex;
use drover_model::releases::{GetInstaller, Installer};
use drover_model::{Error, Result};

use super::{pair, seconds, unique};
use crate::client::Client;
use crate::{Outcome, print};

const NOTABLE_SKEW_MS: i64 = 2000;

fn warnings(host: &Host) -> String {
    let conflict = host
        .conflict
        .as_ref()
        .map(|conflict| format!("{} ({}, {})", conflict.reason, conflict.address, print::time(conflict.at)));
    let skew = host
        .clock_skew_ms
        .filter(|ms| ms.unsigned_abs() >= NOTABLE_SKEW_MS as u64)
        .map(|ms| format!("its clock is off by {:+} s", ms / 1000));
    let mismatch = host
        .is_mismatched()
        .then(|| format!("ZooKeeper has it as {}", if host.online { "offline" } else { "online" }));
    conflict.into_iter().chain(skew).chain(mismatch).collect::<Vec<_>>().join("; ")
}

pub fn names(client: &Client, target: Option<String>) -> Outcome {
    client.call_and_show(GetHostIndex { target, ..GetHostIndex::default() }, |index| index.names.join("\n"))
}

pub fn list(client: &Client, target: Option<String>, mismatched: Option<bool>) -> Outcome {
    let hosts =
        client.all(|cursor, limit| ListHosts { target: target.clone(), mismatched, cursor, limit })?;
    client.show_table(&hosts, ["name", "state", "address", "os", "version", "labels", ""], |host| {
        let fact = |name: &str| {
            host.facts.get(name).and_then(|value| value.split(' ').next()).unwrap_or_default().to_owned()
        };
        [
            host.name.clone(),
            host.state().into(),
            fact("addresses"),
            fact("os"),
            print::joined(&host.version),
            print::pairs(&host.labels),
            warnings(host),
        ]
    })
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a host's labels and facts
    Show { name: String },
    /// Set labels with KEY=VALUE, and remove them with KEY-
    Label {
        name: String,
        #[arg(required = true, value_name = "KEY=VALUE|KEY-", value_parser = label_change)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Show or change the settings of a host, a label or all hosts
    Config(super::host_config::Config),
    /// Print a host's own system and user crontabs
    Crontabs { name: String },
    /// Cut a host's link, and refuse its key for good
    Revoke { name: String },
    /// Clear a host's conflict; if its key was used from another machine, the host has moved there
    Accept { name: String },
    /// Revoke a host and free its name
    Rm { name: String },
}

fn label_change(text: &str) -> Result<(String, Option<String>), String> {
    let removal = text.strip_suffix('-').map(|key| (key.into(), None));
    pair(text)
        .map(|(key, value)| (key, Some(value)))
        .ok()
        .or(removal)
        .ok_or_else(|| "expected KEY=VALUE, or KEY- to remove a label".into())
}

impl Command {
    pub fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Show { name } => client.call_and_show(GetHost { name }, describe),
            Self::Label { name, labels } => {
                let input = HostChange { labels: unique(labels)? };
                client.call_and_show(UpdateHost { name, input }, |host| {
                    format!("{}: {}", host.name, print::pairs(&host.labels))
                })
            }
            Self::Config(command) => command.run(client),
            Self::Crontabs { name } => super::crontabs::show(client, name),
            Self::Revoke { name } => {
                client.call_and_show(RevokeHost { name }, |host| format!("Revoked {}", host.name))
            }
            Self::Accept { name } => client
                .call_and_show(AcceptHost { name }, |host| format!("Cleared the conflict of {}", host.name)),
            Self::Rm { name } => {
                client.call_and_show(RemoveHost { name }, |host| format!("Removed {}", host.name))
            }
        }
    }
}

fn describe(host: &Host) -> String {
    let own = [
        ("name", host.name.clone()),
        ("id", host.id.clone()),
        ("state", host.state().into()),
        ("scheduler", print::joined(&host.scheduler_id)),
        ("warning", warnings(host)),
        ("labels", print::pairs(&host.labels)),
        ("agent version", print::joined(&host.version)),
        ("clock skew (ms)", print::joined(host.clock_skew_ms)),
        ("last seen", print::time(host.last_seen_at)),
        ("enrolled", print::time(host.enrolled_at)),
        ("certificate expires", print::time(host.certificate_expires_at)),
        ("ephemeral", print::joined(host.ephemeral_s.map(print::duration))),
    ];
    format!(
        "{}\n\n{}",
        print::fields(own),
        print::fields(host.facts.iter().map(|(name, value)| (name.as_str(), value.clone())))
    )
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct JoinTokens {
    #[command(subcommand)]
    command: Option<JoinTokenCommand>,
    /// How many hosts it can enrol [default: 1]
    #[arg(long, value_name = "N")]
    uses: Option<u32>,
    /// [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    ttl: Option<u32>,
    /// Given to each host that it enrols
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
    /// Enrol only hosts whose names match
    #[arg(long, value_name = "GLOB")]
    names: Option<String>,
    /// Remove each of its hosts once it has been offline for this long
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    ephemeral: Option<u32>,
    /// Print a line to paste on a new host, which installs the agent and enrols it
    #[arg(long, value_name = "SHELL", value_parser = ["sh", "powershell"])]
    install: Option<String>,
}

#[derive(Subcommand)]
enum JoinTokenCommand {
    /// List the join tokens that can still be used
    List,
    /// Revoke a join token
    Revoke { id: String },
}

fn install_line(client: &Client, shell: &str) -> Result<String> {
    let Installer { sh, powershell } = client.call(&GetInstaller {})?;
    let (line, system) = if shell == "sh" { (sh, "Linux") } else { (powershell, "Windows") };
    line.ok_or_else(|| {
        Error::conflict(format!(
            "the scheduler has no agent for {system}; publish one with `drover release publish`"
        ))
    })
}

impl JoinTokens {
    pub fn run(self, client: &Client) -> Outcome {
        match self.command {
            None => {
                let input = NewJoinToken {
                    uses: self.uses,
                    ttl_s: self.ttl,
                    labels: Some(unique(self.labels)?),
                    names: self.names,
                    ephemeral_s: self.ephemeral,
                };
                let line = self.install.map(|shell| install_line(client, &shell)).transpose()?;
                let made = client.call(&CreateJoinToken { input: Some(input) })?;
                let token = print::joined(&made.token);
                match line {
                    Some(line) => client.show(&serde_json::json!({"line": Installer::with_token(&line, &token), "join_token": made}), |_| Installer::with_token(&line, &token)),
                    None => client.show(&made, |_| token),
                }
            }
            Some(JoinTokenCommand::List) => {
                let tokens = client.all(|cursor, limit| ListJoinTokens { cursor, limit })?;
                client.show_table(
                    &tokens,
                    ["id", "uses left", "expires", "made by", "names", "labels"],
                    |token| {
                        let (uses, expires) = (token.uses_left.to_string(), print::time(token.expires_at));
                        [
                            token.id.clone(),
                            uses,
                            expires,
                            token.created_by.clone(),
                            print::joined(&token.names),
                            print::pairs(&token.labels),
                        ]
                    },
                )
            }
            Some(JoinTokenCommand::Revoke { id }) => {
                client.call_and_show(RevokeJoinToken { id }, |token| format!("Revoked {}", token.id))
            }
        }
    }
}
