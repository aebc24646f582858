//! The schedulers, what they stand on, and how long records are kept.

use drover_model::hosts::{Host, ListHosts};
use drover_model::system::{
    Cluster, Dependency, GetCluster, GetSettings, ListSchedulers, Scheduler, SchedulerChange, Settings,
    SettingsChange, UpdateScheduler, UpdateSettings,
};

use crate::pages::prelude::*;

/// In a few words each.
pub fn troubles(cluster: &Cluster, schedulers: &[Scheduler]) -> Vec<String> {
    let down = cluster
        .zookeeper
        .iter()
        .chain([&cluster.database])
        .filter(|part| !part.ok)
        .map(|part| format!("{} is down", part.name));
    let unready = schedulers
        .iter()
        .filter(|one| !one.ready && !one.draining)
        .map(|one| format!("{} is not ready", one.address));
    let silent = cluster.silent.iter().map(|address| format!("{address} has fallen silent"));
    down.chain(cluster.leader_id.is_none().then(|| "there is no leader".into()))
        .chain(silent)
        .chain(unready)
        .collect()
}

fn health(label: &str, state: &str, note: impl Part) -> View {
    block("tile", parts![quiet(label), span("figure", status(state)), span("small quiet", note)])
}

fn scheduler_row(scheduler: &Scheduler, is_alone: bool) -> Vec<View> {
    let Scheduler { id, address, draining, agents, .. } = scheduler.clone();
    let drain = asking(if draining { "Take back" } else { "Drain" }, move || {
        let (id, title) =
            (id.clone(), format!("{} {address}?", if draining { "Take back" } else { "Drain" }));
        let text = if draining {
            "Agents may move to it again.".into()
        } else {
            format!("Its {} and the lead move to the others. No command is stopped.", count(agents, "agent"))
        };
        Dialog::new(&title, &text).submit(if draining { "Take it back" } else { "Drain it" }, move |_| {
            Ok(call(UpdateScheduler { id: id.clone(), input: SchedulerChange { draining: !draining } }))
        })
    });
    let state = if draining {
        "draining"
    } else if scheduler.ready {
        "ready"
    } else {
        "not_ready"
    };
    let note = scheduler
        .problem
        .clone()
        .filter(|_| !draining)
        .or((scheduler.registered == Some(false) && !draining).then(|| "not in ZooKeeper".into()));
    parts![
        span(
            "row",
            parts![span("code whole", &scheduler.address), scheduler.leader.then(|| span("tag", "leader"))]
        ),
        span("row", parts![status(state), note.map(quiet)]),
        scheduler.agents,
        &scheduler.version,
        quiet(joined(&scheduler.runtimes)),
        ago(scheduler.started_at),
        drain
            .class("small")
            .unless(lacks_all(Permission::ManageSettings))
            .only_if(draining || !is_alone, "It is the only scheduler."),
    ]
}

pub fn page() -> View {
    let (cluster, schedulers) = (
        load(live::CLUSTER, || GetCluster {}),
        load(live::CLUSTER, || ListSchedulers { cursor: None, limit: ALL }),
    );
    let mismatched = load_if(live::CLUSTER, move || {
        cluster.get()?.zookeeper.as_ref().map(|_| ListHosts {
            mismatched: Some(true),
            limit: Some(20),
            ..ListHosts::default()
        })
    });
    let parts = cluster.show(move |cluster| {
        let part = |part: &Dependency| {
            health(
                &part.name,
                if part.ok { "ok" } else { "down" },
                part.problem.as_deref().unwrap_or("answering"),
            )
        };
        let schedulers = schedulers.get().unwrap_or_default();
        let leader = schedulers
            .items
            .iter()
            .find(|one| one.leader)
            .map(|leader| format!("{}, at epoch {}", leader.address, leader.epoch));
        let tiles = parts![
            health("Leader", if cluster.leader_id.is_some() { "ok" } else { "down" }, leader),
            part(&cluster.database),
            cluster
                .zookeeper
                .as_ref()
                .map_or_else(|| health("ZooKeeper", "not_used", "This scheduler is standalone."), part),
        ];
        let silent = cluster
            .silent
            .iter()
            .map(|address| text!["notice warn"; format!("The scheduler at {address} has fallen silent.")]);
        stack![block("tiles", tiles), silent.collect::<Vec<_>>()]
    });
    let headers = ["Scheduler", "State", "Agents", "Version", "Runtimes", "Started", ""];
    let members = dynamic(move || {
        schedulers
            .get()
            .map(|page| {
                card(
                    "Schedulers",
                    Vec::new(),
                    table(
                        &headers,
                        page.items.iter().map(|one| scheduler_row(one, page.items.len() == 1)).collect(),
                    ),
                )
            })
            .view()
    });
    let disagreements = dynamic(move || {
        let row = |host: &Host| {
            parts![
                host_link(&host.name),
                status(host.state()),
                if host.online { "not registered" } else { "still registered" }
            ]
        };
        let page = mismatched.get().filter(|page| !page.items.is_empty());
        page.map(|page| {
            card(
                "Hosts on which the link and ZooKeeper disagree",
                Vec::new(),
                table(&["Host", "Link", "ZooKeeper"], page.items.iter().map(row).collect()),
            )
        })
        .view()
    });
    stack![heading(None, "Cluster", "", Vec::new()), parts, members, disagreements, retention()]
}

fn retention() -> View {
    let settings = load_if(live::CONFIG, || {
        lacks_all(Permission::ManageSettings)
            .and(lacks_all(Permission::Audit))
            .is_none()
            .then_some(GetSettings {})
    });
    dynamic(move || {
        let Some(Settings { job_retention_s, audit_retention_s }) = settings.get().as_deref().cloned() else {
            return None::<View>.view();
        };
        let edit = asking("Edit", move || {
            let fields = vec![
                Field::line("jobs", "Jobs and output").value(time::duration(job_retention_s)),
                Field::line("audit", "Audit entries")
                    .value(time::duration(audit_retention_s))
                    .hint("0 keeps them for ever."),
            ];
            Dialog::new("How long records are kept", "Whatever is older is deleted for good, starting now.")
                .fields(fields)
                .submit("Save, and delete what is older", |values| {
                    // Elsewhere a bare number is seconds; here it is likelier to mean days, and would delete them.
                    if ["jobs", "audit"]
                        .iter()
                        .any(|name| values.text(name).parse().is_ok_and(|number: u32| number > 0))
                    {
                        return Err(Error::invalid("give a unit, such as 90d"));
                    }
                    Ok(call(UpdateSettings {
                        input: SettingsChange {
                            job_retention_s: values.seconds("jobs")?,
                            audit_retention_s: values.seconds("audit")?,
                        },
                    }))
                })
                .dangerous()
        });
        let audit =
            if audit_retention_s == 0 { "for ever".into() } else { time::duration(audit_retention_s) };
        let kept = facts(vec![
            ("Jobs and output", some(time::duration(job_retention_s))),
            ("Audit entries", some(audit)),
        ]);
        card(
            "Retention",
            parts![edit.class("small").unless(lacks_all(Permission::ManageSettings))],
            padded(parts![kept]),
        )
    })
}
