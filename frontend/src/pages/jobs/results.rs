//! A job's totals, its map of hosts, and the hosts grouped by identical results.

use drover_display::log::Log;
use drover_model::jobs::{Counts, ExecutionState, Stream};
use drover_model::overview::{GetOutcomes, OutcomeGroup, Outcomes};
use leptos::prelude::ArcRwSignal;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::diff;
use super::output::{Outputs, viewer_class};
use crate::pages::prelude::*;

/// On more hosts than this, the map is a bar.
const MAX_SQUARES: u32 = 300;
/// On more hosts than this, live output is shown for one chosen host at a time.
const MAX_FOLLOWED_HOSTS: usize = 50;
const MAX_LIVE_LOGS: usize = 10;
const GROUPS_AT_ONCE: usize = 20;
const NAMES_SHOWN: usize = 6;
const NAME_PX: usize = 28;

pub fn load(id: String) -> Remote<Outcomes> {
    live::load(live::JOBS.of(&id), move || GetOutcomes { id: id.clone() })
}

fn href(id: &str, name: &str, value: &str) -> String {
    address::to(&format!("/jobs/{id}"), &[(name, value)])
}

pub fn totals(id: String, outcomes: Remote<Outcomes>) -> View {
    outcomes.show(move |Outcomes { groups }| {
        let mut counts = Counts::default();
        groups.iter().for_each(|group| *counts.0.entry(group.state).or_default() += group.hosts.len() as u32);
        let shares: Vec<(&str, u32)> =
            counts.0.iter().map(|(state, count)| (state.as_str(), *count)).collect();
        let map = if counts.total() <= MAX_SQUARES {
            let mut hosts: Vec<_> =
                groups.iter().flat_map(|group| group.hosts.iter().map(|host| (host, group.state))).collect();
            hosts.sort();
            block(
                "map",
                hosts
                    .iter()
                    .map(|(host, state)| status::square(state.as_str(), host, href(&id, "host", host)))
                    .collect(),
            )
        } else {
            charts::bar(&shares)
        };
        let links: Vec<View> = shares
            .iter()
            .map(|(state, count)| link(&href(&id, "state", state), status::counted(state, *count)))
            .collect();
        stack![
            block(
                "row counts",
                parts![link(&href(&id, "state", ""), span("strong", count(counts.total(), "host"))), links]
            ),
            map
        ]
    })
}

/// What is shown of a group, apart from its hosts. A card stays as it is for as long as this does.
fn key(group: &OutcomeGroup) -> u64 {
    let mut hasher = DefaultHasher::new();
    let alone = (group.truncated || group.stdout.is_none()).then(|| group.hosts.first());
    (group.state, group.exit_code, &group.error, &group.stdout, &group.stderr, alone).hash(&mut hasher);
    hasher.finish()
}

pub fn outcome(group: &OutcomeGroup) -> Vec<View> {
    let exit = group.exit_code.filter(|code| *code != 0).map(|code| span("code", format!("exit {code}")));
    parts![exit, group.duration_ms.map(|ms| quiet(time::took(ms))), status(group.state.as_str())]
}

pub fn groups(id: String, outcomes: Remote<Outcomes>) -> View {
    let (id, state, limit) = (StoredValue::new(id), param("state"), RwSignal::new(GROUPS_AT_ONCE));
    outcomes.once_loaded(move |first| {
        let is_followed = first.groups.iter().map(|group| group.hosts.len()).sum::<usize>()
            <= MAX_FOLLOWED_HOSTS
            && first.groups.iter().any(|group| group.readable && !group.state.is_final());
        let outputs = is_followed.then(|| Outputs::follow(id.get_value(), None));
        // Each card's key, with the place of its group.
        let cards = Memo::new(move |_| {
            let (outcomes, wanted, mut seen) = (
                outcomes.get().unwrap_or_default(),
                word::<ExecutionState>(state),
                HashMap::<u64, u32>::new(),
            );
            let shown = outcomes
                .groups
                .iter()
                .enumerate()
                .filter(|(_, group)| wanted.is_none_or(|wanted| wanted == group.state));
            let keyed = shown.take(limit.get() + 1).map(|(at, group)| {
                (
                    format!(
                        "{} {}",
                        key(group),
                        seen.entry(key(group)).and_modify(|count| *count += 1).or_default()
                    ),
                    at,
                )
            });
            keyed.collect::<Vec<_>>()
        });
        let render = move |key: String| {
            let group = Memo::new(move |before: Option<&OutcomeGroup>| {
                let at = cards.with(|cards| cards.iter().find(|(known, _)| *known == key).map(|(_, at)| *at));
                at.and_then(|at| outcomes.get()?.groups.get(at).cloned())
                    .or(before.cloned())
                    .unwrap_or_default()
            });
            group_card(id, group, outcomes, outputs)
        };
        let below = dynamic(move || match cards.get().len() {
            0 => panel(no_matches(&["state"], screens::loading)),
            found => (found > limit.get())
                .then(|| {
                    row![button("Show more groups", move || limit.update(|limit| *limit += GROUPS_AT_ONCE))]
                })
                .view(),
        });
        stack![
            each(move || cards.get().into_iter().take(limit.get()).map(|(key, _)| key).collect(), render),
            below
        ]
    })
}

fn group_card(
    id: StoredValue<String>,
    group: Memo<OutcomeGroup>,
    outcomes: Remote<Outcomes>,
    outputs: Option<Outputs>,
) -> View {
    let to_host = move |host: &str| link(&href(&id.get_value(), "host", host), host);
    let (first, total, lists_all) =
        (group.get(), Memo::new(move |_| group.with(|group| group.hosts.len())), RwSignal::new(false));
    let names = dynamic(move || {
        let links: Vec<View> =
            group.with(|group| group.hosts.iter().take(NAMES_SHOWN).map(|host| to_host(host)).collect());
        let more = (total.get() > NAMES_SHOWN).then(|| {
            button(&format!("and {} more", total.get() - NAMES_SHOWN), move || {
                lists_all.update(|lists| *lists = !*lists)
            })
            .class("plain")
        });
        span("names", parts![links, more])
    });
    let all_names = move || {
        let row = move |at: usize| {
            block("name-line", parts![group.with(|group| group.hosts.get(at).map(|host| to_host(host)))])
        };
        lists_all
            .get()
            .then(|| {
                Scroller::new(NAME_PX, total.into()).show(
                    "short",
                    "region",
                    "Hosts of this group".into(),
                    false,
                    row,
                )
            })
            .view()
    };
    let body = match outputs.filter(|_| first.state == ExecutionState::Running) {
        Some(outputs) => each(
            move || group.with(|group| group.hosts.iter().take(MAX_LIVE_LOGS).cloned().collect()),
            move |host| {
                let name = host.clone();
                parts![
                    dynamic(move || (total.get() > 1).then(|| text!["log-note"; to_host(&name)]).view()),
                    outputs.brief(&host)
                ]
                .view()
            },
        ),
        None if first.state.is_final() => {
            ended(&first, group, outcomes, href(&id.get_value(), "host", &first.hosts[0]))
        }
        None => (first.state == ExecutionState::Running)
            .then(|| text!["log-note"; "Choose a host to follow its output."])
            .view(),
    };
    let error = first.error.as_ref().map(|error| text!["log-note"; screens::sentence(error)]);
    card(
        names,
        parts![dynamic(move || group.with(outcome).view())],
        parts![keyed(move || lists_all.get().to_string(), all_names), error, body],
    )
}

fn ended(first: &OutcomeGroup, group: Memo<OutcomeGroup>, outcomes: Remote<Outcomes>, whole: String) -> View {
    let name = if first.hosts.len() == 1 {
        first.hosts[0].clone()
    } else {
        format!("{} and others", first.hosts[0])
    };
    let logs = Stream::ALL.iter().zip([&first.stdout, &first.stderr]).filter_map(|(stream, text)| {
        let log = ArcRwSignal::new(Log::of(text.as_ref().filter(|text| !text.is_empty())?));
        Some(log::viewer(viewer_class(*stream, false), format!("{stream} of {name}"), log, None))
    });
    let note = match (&first.stdout, first.truncated) {
        _ if !first.readable => return text!["log-note"; "You may not read this output."],
        (None, _) if first.exit_code.is_some() => Some("The output is not shown here. "),
        (_, true) => Some("This is only the end of the output. "),
        _ => None,
    };
    // One host is no majority to differ from, unless it alone succeeded.
    let usual = Memo::new(move |_| {
        let outcomes = outcomes.get()?;
        let (usual, own) = (outcomes.groups.get(outcomes.usual()?)?, group.get());
        let is_norm = usual.hosts.len() > 1 || usual.state != own.state;
        (is_norm && own.exit_code.is_some() && usual.hosts != own.hosts)
            .then(|| (usual.hosts.len(), usual.stdout.clone(), usual.stderr.clone()))
    });
    let own = [first.stdout.clone(), first.stderr.clone()];
    let difference = dynamic(move || {
        usual.get().and_then(|(hosts, stdout, stderr)| diff::of_output(hosts, &[stdout, stderr], &own)).view()
    });
    parts![
        note.map(|note| text!["log-note"; note, link(&whole, "Open the whole log")]),
        logs.collect::<Vec<_>>(),
        difference
    ]
    .view()
}
