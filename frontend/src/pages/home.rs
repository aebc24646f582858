//! What needs attention, and what has been going on. Every count leads to its list.

use drover_model::Page;
use drover_model::crons::ListCrons;
use drover_model::jobs::ListJobs;
use drover_model::overview::{Activity, ActivityHour, GetActivity, GetHostIndex};
use drover_model::system::{GetCluster, ListSchedulers};

use super::approvals::Inbox;
use super::{cluster, hosts, jobs};
use crate::pages::prelude::*;
use crate::ui::charts::{self, Column};

pub fn page() -> View {
    let hosts = load(live::HOSTS, || GetHostIndex { brief: Some(true), ..GetHostIndex::default() });
    let has_hosts = move || hosts.get().is_some_and(|index| index.total > 0);
    let body = hosts.once_loaded(move |_| {
        keyed(
            move || has_hosts().to_string(),
            move || if has_hosts() { overview(hosts) } else { panel(hosts::enrolment::first_host()) },
        )
    });
    let run = dynamic(|| {
        button("Run a command", || address::go("/run")).class("primary").unless(lacks(Permission::Run)).view()
    });
    stack![heading(None, "Home", "", parts![run]), body]
}

/// `found` is how many there are, and whether there are more than that; `None` while that is not known.
fn tile(label: &str, href: &str, state: &str, found: Option<(usize, bool)>, note: String) -> View {
    let figure =
        found.map_or("…".into(), |(count, has_more)| format!("{count}{}", if has_more { "+" } else { "" }));
    let state = found.map_or("pending", |(count, _)| if count > 0 { state } else { "ok" });
    anchor(
        "tile",
        href,
        false,
        parts![
            span("quiet", label),
            span("figure", status::labelled(state, figure)),
            span("small quiet", note)
        ]
        .view(),
    )
}

fn size<T>(page: &Page<T>) -> (usize, bool) {
    (page.items.len(), page.next.is_some())
}

fn overview(hosts: Remote<drover_model::overview::HostIndex>) -> View {
    let (activity, inbox) = (load(live::JOBS, || GetActivity {}), Inbox::load());
    let crons = load(live::CRONS, || ListCrons { troubled: Some(true), ..ListCrons::default() });
    let (health, schedulers) =
        (load(live::CLUSTER, || GetCluster {}), load(live::CLUSTER, ListSchedulers::default));
    let recent = load(live::JOBS, || ListJobs { limit: Some(8), ..ListJobs::default() });
    let tiles = dynamic(move || {
        let (hosts, crons) = (hosts.get().unwrap_or_default(), crons.get());
        let total = |of: fn(&ActivityHour) -> u32| {
            activity.get().map(|activity| activity.hours.iter().map(of).sum::<u32>() as usize)
        };
        let troubles = health
            .get()
            .zip(schedulers.get())
            .map(|(health, schedulers)| cluster::troubles(&health, &schedulers.items));
        let names = crons.iter().flat_map(|crons| &crons.items).map(|cron| &cron.name);
        let or = |text: String, otherwise: &str| if text.is_empty() { otherwise.into() } else { text };
        let tiles = parts![
            tile(
                "Offline hosts",
                "/hosts?target=is%3Aoffline",
                "offline",
                Some((hosts.offline as usize, false)),
                format!("of {}", count(hosts.total, "host"))
            ),
            tile(
                "Failed jobs",
                "/jobs?state=failed",
                "failed",
                total(|hour| hour.failed).map(|failed| (failed, false)),
                "in the last 24 hours".into()
            ),
            tile(
                "Failing or overdue crons",
                "/crons?troubled=true",
                "overdue",
                crons.as_deref().map(size),
                or(some_of(names, 2), "all on time")
            ),
            tile(
                "Waiting for a person",
                "/approvals",
                "waiting",
                inbox.size(),
                "approvals and paused work".into()
            ),
            tile(
                "Cluster problems",
                "/cluster",
                "down",
                troubles.as_ref().map(|troubles| (troubles.len(), false)),
                or(some_of(troubles.iter().flatten(), 1), "all healthy")
            ),
        ];
        let conflicts = hosts.conflicts.first().map(|first| {
            text!["notice warn"; "Another machine has tried to pass for ", link(&address::to("/hosts", &[("target", &hosts.conflicts.join(","))]), if hosts.conflicts.len() == 1 { first.clone() } else { count(hosts.conflicts.len(), "host") }), "."]
        });
        parts![block("tiles", tiles), conflicts].view()
    });
    let no_jobs = || {
        empty(
            "No jobs yet",
            "Run a command, and it will show here.",
            link_button("button", "/run", "Run a command"),
        )
    };
    stack![
        tiles,
        card("Jobs in the last 24 hours", Vec::new(), activity.show(chart)),
        card(
            "Latest jobs",
            parts![link("/jobs", "All jobs")],
            recent.show(move |page| jobs::table(&Page { items: page.items.clone(), next: None }, no_jobs))
        ),
    ]
}

fn chart(Activity { hours }: &Activity) -> View {
    let states = |hour: &ActivityHour| {
        [
            ("succeeded", hour.succeeded),
            ("failed", hour.failed),
            ("cancelled", hour.cancelled),
            ("running", hour.open),
        ]
    };
    // What has not ended may also be paused, or waiting for approval.
    let word = |state: &'static str| if state == "running" { "open" } else { state };
    let column = |hour: &ActivityHour| Column {
        title: format!(
            "{}: {}",
            time::clock(hour.start),
            joined(states(hour).map(|(state, count)| format!("{count} {}", word(state))))
        ),
        href: None,
        stack: states(hour).map(|(state, count)| (state, count.into())).into(),
    };
    let totals = states(&ActivityHour::default()).into_iter().enumerate().map(|(at, (state, _))| {
        let total: u32 = hours.iter().map(|hour| states(hour)[at].1).sum();
        link(
            &address::to("/jobs", &[("state", if word(state) == state { state } else { "" })]),
            status::labelled(state, format!("{total} {}", word(state))),
        )
    });
    let ticks = hours.iter().step_by(6).map(|hour| time::clock(hour.start)).chain(["now".into()]).collect();
    let plot = charts::columns(
        "chart",
        "Jobs started in each hour",
        hours.iter().map(column).collect(),
        |tallest| format!("{} an hour", count(tallest, "job")),
        ticks,
    );
    padded(parts![plot, block("row counts", totals.collect())])
}
