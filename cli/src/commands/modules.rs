//! `drover module`.

use std::path::PathBuf;

use clap::Subcommand;
use drover_model::modules::{
    ActivateModule, Activation, GetModule, Language, ListModuleVersions, ListModules, ListRecords, Module,
    ModuleVersion, Publication, PublishModule, SetTasker, TaskerAccount,
};
use drover_model::{Result, Timestamp};

use super::{pair, unique};
use crate::client::Client;
use crate::{Outcome, module_source, print};

#[derive(Subcommand)]
pub enum Command {
    /// Make ./NAME, with a Worker, a Processor and a Tasker
    New {
        name: String,
        /// shell, python, java or csharp
        #[arg(long, required_unless_present = "bundled")]
        language: Option<Language>,
        /// Copy the bundled module of this name: health, service, logsearch or check
        #[arg(long, conflicts_with = "language")]
        bundled: bool,
    },
    /// Build a module, and run its Worker and Processor here. Needs no scheduler
    Test {
        dir: PathBuf,
        #[arg(value_name = "KEY=VALUE", value_parser = pair)]
        params: Vec<(String, String)>,
        /// Run the Tasker instead, and print its queue
        #[arg(long, conflicts_with = "params")]
        tasker: bool,
    },
    /// Build a module, upload it, and make it the version that new jobs run
    Publish {
        dir: PathBuf,
        /// Put it on trial on these hosts alone
        #[arg(long, value_name = "TARGET")]
        hosts: Option<String>,
        /// Only store it
        #[arg(long, conflicts_with = "hosts")]
        no_activate: bool,
    },
    /// List modules, or the versions of one
    List { name: Option<String> },
    /// Show a module and its parameters
    Show { name: String },
    /// Choose the version that new jobs run
    Activate {
        name: String,
        version: String,
        /// Put it on trial on these hosts alone
        #[arg(long, value_name = "TARGET")]
        hosts: Option<String>,
    },
    /// Let no new job call a module
    Deactivate { name: String },
    /// Turn a module's Tasker on or off
    Tasker {
        name: String,
        /// The service account with whose grants its queues run
        #[arg(long, required_unless_present = "off")]
        account: Option<String>,
        #[arg(long, conflicts_with = "account")]
        off: bool,
    },
    /// List what a module's Processor has stored, newest first
    Records {
        name: String,
        #[arg(long)]
        host: Option<String>,
        #[arg(long, value_name = "TIME", value_parser = super::audit::moment)]
        since: Option<Timestamp>,
        #[arg(long, value_name = "TIME", value_parser = super::audit::moment)]
        until: Option<Timestamp>,
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
}

fn number(version: &Option<ModuleVersion>) -> String {
    print::joined(version.as_ref().map(|version| &version.manifest.version))
}

fn trial(module: &Module) -> String {
    number(&module.trial) + &print::joined(module.trial_hosts.as_ref().map(|hosts| format!(" on {hosts}")))
}

fn describe(module: &Module) -> String {
    let manifest = module.active.as_ref().or(module.trial.as_ref()).map(|version| &version.manifest);
    let tasker =
        manifest.and_then(|manifest| manifest.tasker.as_ref()).map(|tasker| match &module.tasker_account {
            Some(account) => format!("{} as {account}", tasker.rule),
            None => "off, until `drover module tasker` gives it an account".into(),
        });
    let fields = print::fields([
        ("name", module.name.clone()),
        ("description", print::joined(manifest.and_then(|manifest| manifest.description.as_ref()))),
        ("language", print::joined(manifest.map(|manifest| manifest.language))),
        (
            "active",
            Some(number(&module.active)).filter(|number| !number.is_empty()).unwrap_or("no version".into()),
        ),
        ("on trial", trial(module)),
        ("tasker", print::joined(tasker)),
    ]);
    let Some(params) = manifest.and_then(|manifest| manifest.params.as_ref()) else { return fields };
    let rows = params.iter().map(|(name, param)| {
        let kind = param.choices.as_ref().map_or(param.r#type.unwrap_or_default().to_string(), print::joined);
        [
            name.clone(),
            kind,
            param.default.as_ref().map_or("required".into(), ToString::to_string),
            print::joined(&param.description),
        ]
    });
    format!("{fields}\n\n{}", print::table(["parameter", "type", "default", ""], rows))
}

impl Command {
    pub fn run(self, client: impl Fn() -> Result<Client>) -> Outcome {
        let activate = |name, version, hosts| {
            client()?.call_and_show(ActivateModule { name, input: Activation { version, hosts } }, describe)
        };
        match self {
            Self::New { name, language, .. } => {
                module_source::create(&name, language)?;
                print::note(&format!(
                    "Made ./{name}. Try it with `drover module test {name}`, and then `drover module publish {name}`."
                ));
                Ok(true)
            }
            Self::Test { dir, params, tasker } => module_source::try_out(&dir, unique(params)?, tasker),
            Self::Publish { dir, hosts, no_activate } => {
                let client = client()?;
                let digest = client.upload(&mut &module_source::build(&dir)?[..])?.digest;
                let published = client.call(&PublishModule {
                    input: Publication { digest, activate: Some(!no_activate), hosts },
                })?;
                let module = client.call(&GetModule { name: published.manifest.name.clone() })?;
                client.show(&published, |version| {
                    format!("Published {} {}\n\n{}", module.name, version.manifest.version, describe(&module))
                })
            }
            Self::List { name: None } => {
                let client = client()?;
                let modules = client.all(|cursor, limit| ListModules { cursor, limit })?;
                client.show_table(&modules, ["name", "active", "on trial", "tasker", ""], |module| {
                    let description =
                        module.active.as_ref().and_then(|version| version.manifest.description.as_ref());
                    [
                        module.name.clone(),
                        number(&module.active),
                        trial(module),
                        print::joined(&module.tasker_account),
                        print::joined(description),
                    ]
                })
            }
            Self::List { name: Some(name) } => {
                let client = client()?;
                let versions =
                    client.all(|cursor, limit| ListModuleVersions { name: name.clone(), cursor, limit })?;
                client.show_table(&versions, ["version", "published", "by", "digest"], |version| {
                    [
                        version.manifest.version.clone(),
                        print::time(version.published_at),
                        version.published_by.clone(),
                        version.digest.clone(),
                    ]
                })
            }
            Self::Show { name } => client()?.call_and_show(GetModule { name }, describe),
            Self::Activate { name, version, hosts } => activate(name, Some(version), hosts),
            Self::Deactivate { name } => activate(name, None, None),
            Self::Tasker { name, account, .. } => {
                client()?.call_and_show(SetTasker { name, input: TaskerAccount { account } }, describe)
            }
            Self::Records { name, host, since, until, limit } => {
                let client = client()?;
                let records = client.call(&ListRecords {
                    name,
                    host,
                    since,
                    until,
                    cursor: None,
                    limit: Some(limit),
                })?;
                client.show_table(&records, ["time", "host", "version", "record"], |record| {
                    [
                        print::time(record.at),
                        record.host.clone(),
                        record.module_version.clone(),
                        record.data.to_string(),
                    ]
                })
            }
        }
    }
}
