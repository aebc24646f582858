//! The fleet, searched by target.

pub mod enrolment;
pub mod one;
mod settings;

use drover_model::hosts::{Host, ListHosts};
use drover_model::overview::GetHostIndex;
use drover_model::target::Target;

use crate::pages::prelude::*;

const ROW_PX: usize = 44;
/// Details are read for the rows in view, in steps of this many.
const BLOCK_ROWS: usize = 50;

pub fn page() -> View {
    let enrol = dynamic(|| enrolment::enrol().view());
    stack![
        heading(None, "Hosts", "", parts![enrol]),
        tabs(
            (),
            &[
                ("Fleet", |()| fleet()),
                ("Join tokens", |()| enrolment::tokens()),
                ("Settings", |()| settings::scopes())
            ]
        )
    ]
}

fn labels(host: &Host) -> View {
    span(
        "tags",
        pair_texts(&host.labels)
            .iter()
            .map(|label| anchor("tag", &address::to("/hosts", &[("target", label)]), false, label.view()))
            .collect::<Vec<_>>(),
    )
}

fn line(name: &str, host: Option<&Host>) -> View {
    let details = host.map(|host| {
        let fact = |name: &str| host.facts.get(name).cloned().unwrap_or_default();
        let warning =
            host.conflict.as_ref().map(|_| "conflict").or(host.is_mismatched().then_some("mismatched"));
        parts![
            span("row", parts![status(host.state()), warning.map(status)]),
            labels(host),
            quiet(format!("{} {}", fact("distribution"), fact("distribution_version"))),
            span("code quiet", fact("addresses").split(' ').next()),
            quiet(if host.online { "now".view() } else { ago(host.last_seen_at) }),
        ]
    });
    block("host-line", parts![host_link(name), details])
}

fn fleet() -> View {
    let typed = param("target");
    let flaw = Memo::new(move |_| typed.get()?.parse::<Target>().err());
    // While a target is half typed, the list of the last whole one stays.
    let target = Memo::new(
        move |before: Option<&Option<String>>| {
            if flaw.get().is_some() { before.cloned().flatten() } else { typed.get() }
        },
    );
    let index = load(live::HOSTS, move || GetHostIndex { target: target.get(), ..GetHostIndex::default() });
    let total = Memo::new(move |_| index.get().map_or(0, |index| index.names.len()));
    let scroller = Scroller::new(ROW_PX, total.into());
    let details = load(live::HOSTS, move || {
        let visible = scroller.visible.get();
        let start = visible.start / BLOCK_ROWS * BLOCK_ROWS;
        let cursor =
            index.get().and_then(|index| Some(index.names.get(start.checked_sub(1)?)?.to_lowercase()));
        ListHosts {
            target: target.get(),
            mismatched: None,
            cursor,
            limit: Some((visible.len().max(BLOCK_ROWS).next_multiple_of(BLOCK_ROWS) + BLOCK_ROWS) as u32),
        }
    });
    let row = move |at: usize| {
        let (index, details) = (index.get().unwrap_or_default(), details.get().unwrap_or_default());
        index
            .names
            .get(at)
            .map(|name| line(name, details.items.iter().find(|host| host.name == *name)))
            .view()
    };
    let list = move || match total.get() {
        0 => dynamic(|| no_matches(&["target"], enrolment::first_host)),
        _ => {
            let headers =
                ["Name", "State", "Labels", "System", "Address", "Last seen"].map(|header| span("", header));
            parts![
                block("host-line headers", headers.into()),
                scroller.show("hosts", "region", "List of hosts".into(), false, row)
            ]
            .view()
        }
    };
    let summary = dynamic(move || {
        let index = index.get().unwrap_or_default();
        let run = button("Run on these", move || {
            address::go(&address::to("/run", &[("target", &target.get().unwrap_or("*".into()))]))
        });
        let said = match flaw.get() {
            Some(flaw) => span("bad", screens::sentence(&flaw.message)),
            None => quiet(format!("{}, {} offline", count(index.names.len(), "host"), index.offline)),
        };
        row![
            span("grow", said),
            run.class("small")
                .unless(lacks(Permission::Run))
                .only_if(!index.names.is_empty(), "No host matches.")
        ]
    });
    stack![
        filter_bar(vec![Field::target("target", "Search by target")]),
        summary,
        panel(index.once_loaded(move |_| keyed(move || (total.get() > 0).to_string(), list)))
    ]
}
