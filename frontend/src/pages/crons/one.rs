//! One cron: its schedule, its runs, and how it stands on each host.

use drover_display::yaml;
use drover_model::crons::{
    ApproveCron, Cron, CronChange, CronHost, CronMode, CronRun, CronState, GetCron, ListCronHosts,
    ListCronRuns, PreviewCron, RemoveCron, RunCron, UpdateCron,
};
use drover_model::jobs::Consent;

use super::{run_href, run_state, troubles};
use crate::pages::approvals;
use crate::pages::jobs::fields::described;
use crate::pages::prelude::*;
use crate::ui::charts::Column;

const RUNS_IN_STRIP: u32 = 40;

pub fn page(id: String) -> View {
    let cron = load(live::CRONS, move || GetCron { id: id.clone() });
    cron.once_loaded(move |first| {
        let id = StoredValue::new(first.id.clone());
        let words = load_if(live::ONCE, move || {
            cron.get().map(|cron| PreviewCron {
                rule: cron.rule.clone(),
                count: Some(1),
                ..PreviewCron::default()
            })
        });
        let about = cron.show(move |cron| {
            let schedule = schedule(cron, words.get().map(|firings| firings.words.clone()));
            block(
                "pair",
                parts![
                    card("Schedule", Vec::new(), padded(parts![schedule])),
                    card("Work", Vec::new(), padded(parts![work(cron)]))
                ],
            )
        });
        stack![cron.show(top), strip(id), about, tabs(id, &[("Runs", runs), ("Hosts", hosts)])]
    })
}

fn schedule(cron: &Cron, words: Option<String>) -> View {
    let holders = cron
        .hosts_current
        .zip(cron.hosts_assigned)
        .map(|(current, assigned)| format!("; {current} of {assigned} have this version"));
    facts(vec![
        ("Rule", some(parts![code(&cron.rule), " ", quiet(&cron.zone)])),
        ("Fires", words.map(Part::view)),
        ("Next", cron.next_at.map(|at| parts![time::in_zone(at, &cron.zone), " ", quiet(ago(at))].view())),
        (
            "Fired by",
            some(parts![if cron.mode == CronMode::Agent { "each host" } else { "the scheduler" }, holders]),
        ),
        ("On overlap", some(cron.overlap.as_str())),
        (
            "When late",
            some(if cron.catch_up {
                "catches up".into()
            } else {
                format!("missed after {}", time::duration(cron.lateness_s))
            }),
        ),
        ("Splay", (cron.splay_s > 0).then(|| time::duration(cron.splay_s).view())),
        ("Owner", some(&cron.owner)),
    ])
}

fn work(cron: &Cron) -> View {
    let tasker = cron
        .tasker
        .as_ref()
        .map(|module| text![""; "The Tasker of ", link(&format!("/modules/{module}"), module), "."]);
    parts![
        cron.job.as_ref().map(described),
        cron.queue.as_ref().map(|queue| listing(&yaml::of_queue(queue))),
        tasker
    ]
    .view()
}

fn top(cron: &Cron) -> View {
    let seen = std::sync::Arc::new(cron.clone());
    let action = |label: &str, make: fn(std::sync::Arc<Cron>) -> Dialog| {
        let seen = seen.clone();
        asking(label, move || make(seen.clone()))
    };
    let pause = action(if cron.paused { "Resume" } else { "Pause" }, |cron| {
        let (verb, text) = if cron.paused {
            ("Resume", "It fires from its next slot.")
        } else {
            ("Pause", "It fires no more until it is resumed. A run that has started goes on.")
        };
        let input = CronChange { paused: Some(!cron.paused), ..CronChange::default() };
        Dialog::new(&format!("{verb} {}?", cron.name), text).submit(&format!("{verb} the cron"), move |_| {
            Ok(call(UpdateCron { id: cron.id.clone(), input: input.clone() }))
        })
    });
    let remove = action("Remove", |cron| {
        Dialog::new(
            &format!("Remove {}?", cron.name),
            "It fires no more. Its jobs stay, and a run that has started goes on.",
        )
        .submit("Remove the cron", move |_| {
            Ok(call_then(RemoveCron { id: cron.id.clone(), target: None }, |_| address::go("/crons")))
        })
        .dangerous()
    });
    let run = action("Run now", |cron| {
        let (id, key) = (cron.id.clone(), api::fresh_key());
        let open = |run: CronRun| run_href(&run).iter().for_each(|href| address::go(href));
        Dialog::new(
            &format!("Run {} now?", cron.name),
            "It runs with your rights, on the hosts that its target matches now.",
        )
        .body(move || stack![work(&cron), cron.job.as_ref().map(super::editor::matched)])
        .submit("Run it now", move |_| {
            Ok(call_then(RunCron { id: id.clone(), idempotency_key: key.clone() }, open))
        })
    });
    let approve = action("Approve", |cron| {
        let (id, input) = (
            cron.id.clone(),
            Some(Consent { fingerprint: cron.approval.clone().map(|approval| approval.fingerprint) }),
        );
        let hosts = cron.hosts_approved.clone().unwrap_or_default();
        Dialog::new(
            &format!("Approve {} on {}?", cron.name, count(hosts.len(), "host")),
            &some_of(&hosts, 20),
        )
        .body(move || stack![schedule(&cron, None), work(&cron)])
        .submit("Approve the cron", move |_| Ok(call(ApproveCron { id: id.clone(), input: input.clone() })))
    });
    let (href, of_tasker) = (format!("/crons/{}/edit", cron.id), "It fires a Tasker, which its module sets.");
    let edit = button("Edit", move || address::go(&href)).only_if(cron.tasker.is_none(), of_tasker);
    let actions = [remove, pause, edit, run.class("primary").only_if(cron.tasker.is_none(), of_tasker)]
        .map(|action| action.unless(lacks(Permission::Run)).view());
    let state = span(
        "row",
        parts![
            status::announced("State of the cron", cron.state.as_str()),
            troubles(cron.failing, cron.overdue)
        ],
    );
    stack![
        heading(Some(("Crons", "/crons")), &cron.name, state, actions.into()),
        approvals::notice(&cron.approval, cron.state == CronState::AwaitingApproval, || parts![
            approve.class("primary").unless(approvals::may_not_approve(&cron.owner))
        ]),
    ]
}

fn strip(id: StoredValue<String>) -> View {
    let recent = load(live::CRONS, move || ListCronRuns {
        id: id.get_value(),
        limit: Some(RUNS_IN_STRIP),
        ..ListCronRuns::default()
    });
    dynamic(move || {
        let column = |run: &CronRun| Column {
            title: joined(
                [
                    Some(run.scheduled_at.to_string()),
                    run.host.clone(),
                    Some(run.state.to_string()),
                    run.duration_ms.map(time::took),
                ]
                .into_iter()
                .flatten(),
            ),
            href: run_href(run),
            stack: vec![(run.state.as_str(), run.duration_ms.unwrap_or_default().max(1))],
        };
        let columns: Vec<Column> = recent.get().unwrap_or_default().items.iter().rev().map(column).collect();
        let chart = |columns| {
            charts::columns(
                "chart strip",
                "Recent runs by their duration",
                columns,
                time::took,
                vec!["older".into(), "newer".into()],
            )
        };
        (!columns.is_empty()).then(|| card("Recent runs", Vec::new(), padded(parts![chart(columns)]))).view()
    })
}

fn runs(id: StoredValue<String>) -> View {
    let cursor = param("cursor");
    let runs = load(live::CRONS, move || ListCronRuns {
        id: id.get_value(),
        host: None,
        cursor: cursor.get(),
        limit: Some(20),
    });
    let row = |run: &CronRun| {
        let note = run.note.clone().or(run.manual.then(|| "on request".into()));
        parts![
            ago(run.scheduled_at),
            run_state(run),
            run.host.as_deref().map(host_link),
            run.duration_ms.map(time::took),
            note.map(quiet)
        ]
    };
    let none = || {
        empty("It has not run yet", "Its first slot has not come. Run now starts it at once.", None::<View>)
    };
    panel(runs.show(move |page| list(page, &["Slot", "State", "Host", "Took", "Note"], row, none)))
}

fn hosts(id: StoredValue<String>) -> View {
    let cursor = param("cursor");
    let hosts =
        load(live::CRONS, move || ListCronHosts { id: id.get_value(), cursor: cursor.get(), limit: None });
    let row = |host: &CronHost| {
        let column =
            |ms: &u64| Column { title: time::took(*ms), href: None, stack: vec![("pending", (*ms).max(1))] };
        let durations = charts::columns(
            "chart spark",
            "Durations of its latest runs",
            host.durations_ms.iter().map(column).collect(),
            time::took,
            Vec::new(),
        );
        let note = host.note.clone().or((!host.current).then(|| "it does not have this version yet".into()));
        let last = span("row", parts![host.last_run.as_ref().map(run_state), troubles(false, host.overdue)]);
        parts![
            host_link(&host.host),
            last,
            (!host.durations_ms.is_empty()).then_some(durations),
            host.next_at.map(ago),
            note.map(quiet)
        ]
    };
    let none = || {
        empty(
            "It is on no host",
            "Its target matches none now.",
            link_button("button", "/hosts", "See the hosts"),
        )
    };
    panel(hosts.show(move |page| list(page, &["Host", "Last run", "Durations", "Next", "Note"], row, none)))
}
