//! One host: its facts, history, crons and settings.

use drover_model::crons::{ListCrons, ListCrontabs};
use drover_model::hosts::{AcceptHost, GetHost, Host, HostChange, RemoveHost, RevokeHost, UpdateHost};
use drover_model::jobs::ListJobs;

use super::{labels, settings};
use crate::pages::prelude::*;
use crate::pages::{crons, jobs};

type State = (StoredValue<String>, Remote<Host>);

pub fn page(name: String) -> View {
    let name = StoredValue::new(name);
    let host = load(live::HOSTS, move || GetHost { name: name.get_value() });
    let sections: &[Tab<State>] =
        &[("Overview", overview), ("History", history), ("Crons", its_crons), ("Crontabs", crontabs)];
    host.once_loaded(move |_| stack![host.show(move |host| top(name, host)), tabs((name, host), sections)])
}

fn top(name: StoredValue<String>, host: &Host) -> View {
    let manage = |label: &str, make: fn(String) -> Dialog| {
        asking(label, move || make(name.get_value())).unless(lacks_all(Permission::ManageHosts))
    };
    let revoke = manage("Revoke", |name| {
        Dialog::new(&format!("Revoke {name}?"), "Its link is cut and its key is refused for good. What it is running becomes lost. It stays listed, and its name stays taken.")
            .submit("Revoke 1 host", move |_| Ok(call(RevokeHost { name: name.clone() })))
            .dangerous()
    });
    let remove = manage("Remove", |name| {
        Dialog::new(&format!("Remove {name}?"), "It is revoked and its name becomes free. Its history stays.")
            .submit("Remove 1 host", move |_| {
                Ok(call_then(RemoveHost { name: name.clone() }, |_| address::go("/hosts")))
            })
            .dangerous()
    });
    let accept = manage("Accept", |name| {
        Dialog::new(
            &format!("Clear the conflict of {name}?"),
            "If its key was used from another machine or folder, that one becomes the host.",
        )
        .submit("Accept", move |_| Ok(call(AcceptHost { name: name.clone() })))
    });
    let run = button("Run", move || address::go(&address::to("/run", &[("target", &name.get_value())])))
        .class("primary");
    let actions = parts![
        revoke.only_if(!host.revoked, "It has been revoked."),
        remove,
        run.unless(lacks(Permission::Run)).only_if(!host.revoked, "It has been revoked.")
    ];
    let conflict = host.conflict.as_ref().map(|conflict| {
        block(
            "notice warn row",
            parts![
                span(
                    "grow",
                    parts![
                        format!("Refused {} ", conflict.address),
                        ago(conflict.at),
                        format!(": {}.", conflict.reason)
                    ]
                ),
                accept.class("small")
            ],
        )
    });
    let mismatch = host.is_mismatched().then(|| text!["notice warn"; format!("ZooKeeper has this host as {}, and its link says otherwise.", if host.online { "offline" } else { "online" })]);
    stack![
        heading(
            Some(("Hosts", "/hosts")),
            &host.name,
            status::announced("State of the host", host.state()),
            actions
        ),
        conflict,
        mismatch
    ]
}

fn edit_labels(host: &Host) -> Button {
    let (name, before) = (host.name.clone(), host.labels.clone());
    let dialog = move || {
        let (name, before) = (name.clone(), before.clone());
        let field = Field::area("labels", "Labels")
            .value(pair_texts(&before).join("\n"))
            .hint("KEY=VALUE on each line.");
        Dialog::new(
            &format!("Labels of {name}"),
            "Labels may decide who can use this host, and which secrets and crons it gets.",
        )
        .fields(vec![field])
        .submit("Save", move |values| {
            let after = values.pairs("labels")?.unwrap_or_default();
            let changed = before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
            Ok(call(UpdateHost {
                name: name.clone(),
                input: HostChange {
                    labels: changed.map(|key| (key.clone(), after.get(key).cloned())).collect(),
                },
            }))
        })
    };
    asking("Edit labels", dialog).class("small").unless(lacks_all(Permission::ManageHosts))
}

fn overview((name, host): State) -> View {
    let about = host.show(|host| {
        let skew = host
            .clock_skew_ms
            .map(|ms| span(if ms.abs() >= 2000 { "warn" } else { "" }, format!("{ms:+} ms")));
        let own = facts(vec![
            ("Labels", some(if host.labels.is_empty() { quiet("none") } else { labels(host) })),
            ("Agent", host.version.as_ref().map(Part::view)),
            ("Last seen", some(ago(host.last_seen_at))),
            ("Clock", skew),
            ("Enrolled", some(ago(host.enrolled_at))),
            ("Certificate expires", some(ago(host.certificate_expires_at))),
            ("Removed once offline for", host.ephemeral_s.map(|seconds| time::duration(seconds).view())),
            ("Audit", some(link(&address::to("/audit", &[("host", &host.name)]), "Its entries"))),
            ("Id", some(code(&host.id))),
        ]);
        let reported = facts(host.facts.iter().map(|(name, value)| (&**name, some(code(value)))).collect());
        block(
            "pair",
            parts![
                card("About", parts![edit_labels(host)], padded(parts![own])),
                card("Facts that it reports", Vec::new(), padded(parts![reported]))
            ],
        )
    });
    stack![about, settings::of_host(name.get_value())]
}

fn history((name, _): State) -> View {
    let cursor = param("cursor");
    let jobs = load(live::JOBS, move || ListJobs {
        host: Some(name.get_value()),
        cursor: cursor.get(),
        ..ListJobs::default()
    });
    let none = move || {
        empty(
            "Nothing has run here",
            "Jobs that include this host are listed here.",
            link_button("button", &address::to("/run", &[("target", &name.get_value())]), "Run a command"),
        )
    };
    panel(jobs.show(move |page| jobs::table_for(page, &name.get_value(), none)))
}

fn its_crons((name, _): State) -> View {
    let cursor = param("cursor");
    let crons = load(live::CRONS, move || ListCrons {
        target: Some(name.get_value()),
        cursor: cursor.get(),
        ..ListCrons::default()
    });
    panel(crons.show(|page| {
        crons::table(page, || {
            empty(
                "No cron is on this host",
                "Add one, or import the host's own crontabs.",
                link_button("button", "/crons/new", "New cron"),
            )
        })
    }))
}

fn crontabs((name, _): State) -> View {
    // Each read is audited, so it is not repeated.
    load(live::ONCE, move || ListCrontabs { name: name.get_value() }).show(move |crontabs| {
        if !crontabs.tasks.is_empty() {
            let rows = crontabs.tasks.iter().map(|task| {
                let state = task
                    .error
                    .as_deref()
                    .map_or_else(|| status(if task.enabled { "active" } else { "paused" }), alert);
                parts![
                    code(&task.name),
                    state,
                    task.user.clone(),
                    joined(&task.triggers),
                    code(joined(&task.actions))
                ]
            });
            return card(
                "Task Scheduler",
                parts![quiet("Drover only lists these.")],
                table(&["Task", "State", "User", "When", "Runs"], rows.collect()),
            );
        }
        if crontabs.items.is_empty() {
            return panel(empty(
                "This host has no crontabs",
                "Its own cron daemon has nothing to run.",
                link_button("button", "/crons/new", "New cron"),
            ));
        }
        let files = crontabs.items.iter().map(|file| {
            let body = file.error.as_deref().map_or_else(|| listing(&file.text), alert);
            card(code(&file.path), parts![file.user.as_ref().map(quiet)], padded(parts![body]))
        });
        let import = link_button(
            "button",
            &address::to("/crons", &[("tab", "import"), ("target", &name.get_value())]),
            "Import these",
        );
        stack![
            row![
                span(
                    "grow quiet",
                    "What the host's own cron daemon runs. Drover does not change these files."
                ),
                import
            ],
            files.collect::<Vec<_>>()
        ]
    })
}
