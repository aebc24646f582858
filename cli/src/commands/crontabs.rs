//! `drover host crontabs` and `drover cron import`.

use std::path::PathBuf;

use clap::Args;
use drover_model::crons::{
    CronImport, CronMode, Crontab, ImportCrons, ListCrontabs, RejectedLine, ScheduledTask,
};

use super::{crons, read_text};
use crate::client::Client;
use crate::{Outcome, print};

#[derive(Args)]
pub struct Import {
    /// The hosts that the crons are for
    target: String,
    /// A crontab; - is standard input [default: the hosts' own]
    file: Option<PathBuf>,
    /// The file has a column for the user. Assumed for /etc/crontab and /etc/cron.d
    #[arg(long, requires = "file")]
    system: bool,
    /// Whose crontab the file is [default: the agent's own user]
    #[arg(long, value_name = "USER", requires = "file", conflicts_with = "system")]
    run_as: Option<String>,
    /// For lines under no CRON_TZ [default: each host's own]
    #[arg(long)]
    zone: Option<String>,
    /// scheduler or agent [default: agent]
    #[arg(long)]
    mode: Option<CronMode>,
}

fn rejection(RejectedLine { host, path, line, why }: &RejectedLine) -> String {
    let place = [host.clone(), path.clone(), line.map(|number| format!("line {number}"))];
    print::plain(&format!("not taken: {}: {why}", place.into_iter().flatten().collect::<Vec<_>>().join(" ")))
}

impl Import {
    pub fn run(self, client: &Client) -> Outcome {
        let Self { target, file, system, run_as, zone, mode } = self;
        let is_system = |path: &PathBuf| {
            path.ends_with("etc/crontab") || path.parent().is_some_and(|folder| folder.ends_with("cron.d"))
        };
        let system = (system || file.as_ref().is_some_and(is_system)).then_some(true);
        let text = file.as_deref().map(read_text).transpose()?;
        let imported =
            client.call(&ImportCrons { input: CronImport { target, text, system, run_as, zone, mode } })?;
        client.show(&imported, |imported| {
            crons::table(&[&imported.created[..], &imported.extended].concat())
        })?;
        if !client.is_json {
            imported.rejected.iter().for_each(|line| print::note(&rejection(line)));
            let [created, extended, unchanged] =
                [&imported.created, &imported.extended, &imported.unchanged].map(Vec::len);
            print::note(&format!(
                "{created} new, {extended} given more hosts, {unchanged} there already, {} not taken.",
                imported.rejected.len()
            ));
            if created > 0 {
                print::note(
                    "New crons are paused. Take a line out of its crontab before you resume its cron, or it runs twice.",
                );
            }
        }
        Ok(imported.rejected.is_empty())
    }
}

pub fn show(client: &Client, name: String) -> Outcome {
    let file = |Crontab { path, text, error, .. }: &Crontab| {
        let lines = text.lines().map(|line| format!("\n  {}", print::plain(&line.replace('\t', " "))));
        format!(
            "{}:{}{}",
            print::plain(path),
            print::plain(&print::joined(error.as_ref().map(|error| format!(" {error}")))),
            lines.collect::<String>()
        )
    };
    let task = |ScheduledTask { name, enabled, user, triggers, actions, error }: &ScheduledTask| {
        let parts =
            [("as", user.as_slice()), ("when", triggers), ("runs", actions), ("error", error.as_slice())];
        let lines = parts.iter().flat_map(|(word, values)| {
            values.iter().map(move |value| format!("\n  {word} {}", print::plain(value)))
        });
        format!(
            "{}:{}{}",
            print::plain(name),
            if *enabled || error.is_some() { "" } else { " disabled" },
            lines.collect::<String>()
        )
    };
    client.call_and_show(ListCrontabs { name }, |crontabs| {
        crontabs.items.iter().map(file).chain(crontabs.tasks.iter().map(task)).collect::<Vec<_>>().join("\n")
    })
}
