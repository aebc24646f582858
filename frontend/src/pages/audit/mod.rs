//! Searching, exporting and verifying the audit log.

pub mod entry;

use drover_model::audit::{
    AuditEntry, AuditFilter, ExportAudit, ExportFormat, GetCheckpoint, ListAudit, Verification, VerifyAudit,
};

use crate::pages::prelude::*;

const FILTERS: [&str; 8] = ["text", "actor", "action", "host", "outcome", "job_id", "since", "until"];
const ACTIONS: [&str; 14] = [
    "job",
    "execution",
    "output",
    "queue",
    "cron",
    "host",
    "module",
    "secret",
    "session",
    "user",
    "token",
    "grant",
    "audit",
    "settings",
];
const OUTCOMES: [&str; 9] =
    ["ok", "refused", "succeeded", "failed", "timed_out", "cancelled", "skipped", "unreachable", "lost"];

/// The links to what an entry is about.
fn subjects(entry: &AuditEntry) -> View {
    let id = |field: &str| entry.details[field].as_str().map(address::encode);
    let links = parts![
        entry.host.as_ref().map(|host| link(&format!("/hosts/{}", address::encode(host)), host)),
        entry.job_id.as_ref().map(|id| link(&format!("/jobs/{}", address::encode(id)), "job")),
        id("queue_id").map(|id| link(&format!("/queues/{id}"), "queue")),
        id("cron_id").map(|id| link(&format!("/crons/{id}"), "cron")),
    ];
    let named = [
        "/name",
        "/after/name",
        "/before/name",
        "/after/scope",
        "/before/scope",
        "/summary",
        "/params/command",
        "/why",
    ]
    .iter()
    .find_map(|path| entry.details.pointer(path)?.as_str());
    span("names", parts![links, named.map(|text| quiet(shorten(text, 50)))])
}

pub fn page() -> View {
    let ([text, actor, action, host, outcome, job_id, since, until], cursor) =
        (FILTERS.map(param), param("cursor"));
    let filter = move || AuditFilter {
        text: text.get(),
        actor: actor.get(),
        action: action.get(),
        host: host.get(),
        outcome: outcome.get(),
        job_id: job_id.get(),
        since: word(since),
        until: word(until),
        after_seq: None,
    };
    let entries = load(live::AUDIT, move || {
        let AuditFilter { text, actor, action, host, outcome, job_id, since, until, after_seq } = filter();
        ListAudit {
            text,
            actor,
            action,
            host,
            outcome,
            job_id,
            since,
            until,
            after_seq,
            cursor: cursor.get(),
            limit: Some(50),
        }
    });
    let exports = dynamic(move || {
        let export = |(format, label): (ExportFormat, &'static str)| {
            let AuditFilter { text, actor, action, host, outcome, job_id, since, until, after_seq } =
                filter();
            let href = api::href(&ExportAudit {
                text,
                actor,
                action,
                host,
                outcome,
                job_id,
                since,
                until,
                after_seq,
                format: Some(format),
            });
            lacks(Permission::Audit).map_or_else(
                || download(href, format!("audit.{format}"), label),
                |why| button(label, || ()).class("small").unless(Some(why)).view(),
            )
        };
        Vec::from([(ExportFormat::Jsonl, "Export JSONL"), (ExportFormat::Csv, "Export CSV")].map(export))
            .view()
    });
    let filters = vec![
        Field::line("text", "Words"),
        Field::line("actor", "Actor"),
        Field::suggesting("action", "Action", ACTIONS.map(Into::into).into()),
        Field::line("host", "Host"),
        Field::choice("outcome", "Outcome", Some("any"), OUTCOMES),
        Field::line("job_id", "Job id"),
        Field::date("since", "Since (UTC)"),
        Field::date("until", "Before (UTC)"),
    ];
    let row = |entry: &AuditEntry| {
        parts![
            link(&format!("/audit/{}", entry.seq), span("code whole", &entry.action)),
            status(&entry.outcome),
            span("whole", &entry.actor),
            subjects(entry),
            ago(entry.at),
            quiet(entry.seq.to_string())
        ]
    };
    let none = || {
        no_matches(&FILTERS, || {
            empty(
                "No entries that you may see",
                "Your grant covers hosts on which nothing has happened yet.",
                link_button("button", "/account", "See your rights"),
            )
        })
    };
    stack![
        heading(None, "Audit", "", parts![exports]),
        keyed(
            || joined(lacks_all(Permission::Audit)),
            || lacks(Permission::Audit).is_none().then(chain).view()
        ),
        filter_bar(filters),
        panel(entries.show(move |page| list(
            page,
            &["Action", "Outcome", "Actor", "About", "When", "Entry"],
            row,
            none
        ))),
    ]
}

/// The last verification, which is itself in the log, and how far the log has grown since.
fn chain() -> View {
    let may_verify = || lacks_all(Permission::Audit).is_none();
    let last = load_if(live::AUDIT, move || {
        may_verify().then(|| ListAudit {
            action: Some("audit.verify".into()),
            limit: Some(20),
            ..ListAudit::default()
        })
    });
    let (head, attempt) =
        (load_if(live::AUDIT, move || may_verify().then_some(GetCheckpoint {})), Attempt::default());
    let standing = dynamic(move || {
        let (Some(last), Some(head)) = (last.get(), head.get()) else {
            return quiet(
                lacks_all(Permission::Audit)
                    .map_or("…", |_| "Only an auditor of the whole fleet can verify the chain."),
            );
        };
        let Some((entry, found)) = last.items.iter().find_map(|entry| {
            Some((entry, serde_json::from_value::<Verification>(entry.details.clone()).ok()?))
        }) else {
            return row![
                status::labelled("pending", "Not verified yet".into()),
                quiet(format!("The chain has {} entries.", head.seq))
            ];
        };
        let verdict = match (found.ok, found.bad_seq) {
            (true, _) => parts![
                status::labelled("verified", "Chain verified".into()),
                quiet(format!(
                    "{} entries sound; {} added since.",
                    found.entries,
                    head.seq - found.last_seq.unwrap_or_default()
                ))
            ],
            (_, bad) => parts![
                status::labelled("broken", "Chain broken".into()),
                bad.map(|seq| link(&format!("/audit/{seq}"), format!("at entry {seq}"))),
                found.problem
            ],
        };
        row![verdict, quiet(parts![format!("Checked by {} ", entry.actor), ago(entry.at), "."])]
    });
    let parts = parts![
        row![span("grow", standing), attempt.button("Verify now", "small", || lacks_all(Permission::Audit))],
        attempt.problem()
    ];
    form("card padded stack", parts, move || attempt.make(Ok(call(VerifyAudit { input: None })), || ()))
}
