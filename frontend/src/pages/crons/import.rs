//! Turning crontabs into paused crons.

use drover_model::Page;
use drover_model::crons::{CronImport, CronMode, ImportCrons, Imported, RejectedLine};

use crate::pages::prelude::*;

pub fn page() -> View {
    let (values, attempt, imported) = (Values::default(), Attempt::default(), RwSignal::new(None));
    let options = vec![
        Field::choice("mode", "Fired by", None, [CronMode::Agent, CronMode::Scheduler]),
        Field::suggesting("zone", "Zone", time::zones()).hint("The default is each host's own."),
        Field::line("run_as", "Whose crontab").hint("For a pasted one."),
    ];
    let fields = parts![
        text!["quiet"; "Each line becomes a paused cron, and no crontab is changed. Importing again adds only what is new."],
        Field::target("target", "Hosts").value(param("target").get().unwrap_or_default()).show(values),
        Field::area("text", "Crontab")
            .example("30 2 * * * /usr/local/bin/backup")
            .hint("Leave it empty to read the hosts' own.")
            .show(values),
        Field::check("system", "It has a column for the user, as /etc/crontab does").show(values),
        grid(values, options),
        attempt.problem(),
        row![attempt.button("Import", "primary", || lacks(Permission::Run))],
    ];
    let submit = move || {
        let input = CronImport {
            target: values.text("target"),
            text: values.optional("text").map(|_| values.exact("text")),
            system: values.flag("system").then_some(true),
            run_as: values.optional("run_as"),
            zone: values.optional("zone"),
            mode: values.word("mode"),
        };
        attempt.make(
            Ok(call_then(ImportCrons { input }, move |outcome| _ = imported.try_set(Some(outcome)))),
            || (),
        );
    };
    stack![form("card padded stack", fields, submit), dynamic(move || imported.get().map(outcome).view())]
}

fn outcome(Imported { created, extended, unchanged, rejected }: Imported) -> View {
    let lists = [
        ("Created, and paused", created),
        ("Extended to more hosts", extended),
        ("Imported before", unchanged),
    ];
    let lists = lists.into_iter().filter(|(_, items)| !items.is_empty()).map(|(title, items)| {
        card(title, Vec::new(), super::table(&Page { items, next: None }, screens::loading))
    });
    let row = |line: &RejectedLine| {
        parts![line.host.as_ref(), line.path.as_ref().map(code), line.line, span("bad", &line.why)]
    };
    let rejected = (!rejected.is_empty()).then(|| {
        card(
            "Not imported",
            Vec::new(),
            table(&["Host", "File", "Line", "Why"], rejected.iter().map(row).collect()),
        )
    });
    let parts: Vec<View> = rejected.into_iter().chain(lists).collect();
    if parts.is_empty() { text!["notice"; "There was nothing to import."] } else { block("stack", parts) }
}
