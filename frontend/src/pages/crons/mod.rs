//! The list of crons, and the coming 24 hours.

pub mod editor;
mod import;
pub mod one;

use drover_model::crons::{Cron, CronRun, CronState, ListCrons, PreviewCron};
use drover_model::target::Target;
use drover_model::{Page, Timestamp};

use crate::pages::prelude::*;

const DAY_MS: i64 = 24 * 3600 * 1000;
const CRONS_IN_DAY: usize = 40;
/// The most that one call gives.
const MAX_FIRINGS: u32 = 1000;

pub fn page() -> View {
    let sections: &[Tab<()>] =
        &[("All", |()| all()), ("Coming 24 hours", |()| coming()), ("Import", |()| import::page())];
    stack![heading(None, "Crons", "", parts![dynamic(|| new().view())]), tabs((), sections)]
}

fn new() -> Button {
    button("New cron", || address::go("/crons/new")).class("primary").unless(lacks(Permission::Run))
}

fn troubles(failing: bool, overdue: bool) -> Vec<View> {
    parts![failing.then(|| status("failing")), overdue.then(|| status("overdue"))]
}

fn run_href(run: &CronRun) -> Option<String> {
    run.job_id
        .as_ref()
        .map(|id| format!("/jobs/{id}"))
        .or(run.queue_id.as_ref().map(|id| format!("/queues/{id}")))
}

fn run_state(run: &CronRun) -> View {
    run_href(run).map_or_else(|| status(run.state.as_str()), |href| link(&href, status(run.state.as_str())))
}

fn cron_link(cron: &Cron) -> View {
    link(&format!("/crons/{}", cron.id), &cron.name)
}

pub fn table(page: &Page<Cron>, none: impl FnOnce() -> View) -> View {
    let row = |cron: &Cron| {
        parts![
            cron_link(cron),
            span("row", parts![status(cron.state.as_str()), troubles(cron.failing, cron.overdue)]),
            parts![span("code whole", &cron.rule), " ", quiet(&cron.zone)],
            quiet(cron.mode.as_str()),
            cron.last_run
                .as_ref()
                .map(|run| span("row", parts![run_state(run), quiet(ago(run.scheduled_at))])),
            cron.next_at.map(ago),
        ]
    };
    list(page, &["Cron", "State", "Rule", "Fired by", "Last run", "Next"], row, none)
}

fn all() -> View {
    let [state, target, troubled, cursor] = ["state", "target", "troubled", "cursor"].map(param);
    let crons = load(live::CRONS, move || ListCrons {
        state: word(state),
        target: target.get().filter(|text| text.parse::<Target>().is_ok()),
        troubled: troubled.get().map(|_| true),
        cursor: cursor.get(),
        limit: None,
    });
    let none = || {
        no_matches(&["state", "target", "troubled"], || {
            empty(
                "No crons yet",
                "A cron starts a job or a queue on a schedule. Add one, or import a host's crontab.",
                new(),
            )
        })
    };
    let filters = vec![
        Field::state(CronState::ALL),
        Field::target("target", "On hosts"),
        Field::check("troubled", "Only failing or overdue"),
    ];
    stack![filter_bar(filters), panel(crons.show(move |page| table(page, none)))]
}

fn coming() -> View {
    let start = Timestamp(leptos::prelude::untrack(time::now).0 / 60_000 * 60_000);
    let crons =
        load(live::ONCE, || ListCrons { state: Some(CronState::Active), limit: ALL, ..ListCrons::default() });
    panel(crons.once_loaded(move |page| {
        let mut due: Vec<&Cron> = page.items.iter().filter(|cron| cron.next_at.is_some_and(|at| at.0 < start.0 + DAY_MS)).collect();
        if due.is_empty() {
            return empty("Nothing is due", "No active cron fires in the coming 24 hours.", new());
        }
        due.sort_by_key(|cron| cron.next_at);
        let ticks = (0..=4).map(|quarter| time::clock(Timestamp(start.0 + quarter * DAY_MS / 4))).collect();
        let header = block("time-line headers", parts![span("", "Cron"), charts::axis(ticks), span("", "Runs"), span("", "Next")]);
        let is_cut = due.len() > CRONS_IN_DAY || page.next.is_some();
        let more = is_cut.then(|| text!["log-note"; format!("These are the first {} to fire, of the first {} by name.", due.len().min(CRONS_IN_DAY), page.items.len())]);
        parts![header, due.iter().take(CRONS_IN_DAY).map(|cron| day_of((*cron).clone(), start)).collect::<Vec<_>>(), more].view()
    }))
}

fn day_of(cron: Cron, start: Timestamp) -> View {
    let asked = PreviewCron {
        rule: cron.rule.clone(),
        zone: Some(cron.zone.clone()),
        after: Some(start),
        count: Some(MAX_FIRINGS),
    };
    let firings = load(live::ONCE, move || asked.clone());
    dynamic(move || {
        let firings = firings.get().unwrap_or_default();
        let today: Vec<Timestamp> =
            firings.items.iter().copied().filter(|at| at.0 < start.0 + DAY_MS).collect();
        let (share, is_cut) =
            (|at: Timestamp| (at.0 - start.0) as f64 / DAY_MS as f64, today.len() == MAX_FIRINGS as usize);
        // Firings too close to tell apart are one mark.
        let runs = today.chunk_by(|one, next| next.0 - one.0 <= 5 * 60_000);
        let mut marks: Vec<View> = runs
            .map(|run| {
                charts::mark(
                    "accent".into(),
                    time::clock(run[0]),
                    share(run[0]),
                    share(run[run.len() - 1]) - share(run[0]),
                )
            })
            .collect();
        marks.extend(today.last().filter(|_| is_cut).map(|last| {
            charts::mark(
                "unknown".into(),
                format!("Past the first {MAX_FIRINGS} firings"),
                share(*last),
                1.0 - share(*last),
            )
        }));
        let next = firings.items.iter().find(|at| **at > time::now()).map(|at| ago(*at));
        block(
            "time-line",
            parts![
                cron_link(&cron),
                charts::figure("track", firings.words.clone(), marks),
                quiet(format!("{}{}", today.len(), if is_cut { "+" } else { "" })),
                quiet(next)
            ],
        )
    })
}
