//! The list of jobs.

mod diff;
pub mod fields;
pub mod one;
mod output;
pub mod results;
pub mod run;

use drover_model::Page;
use drover_model::jobs::{Job, JobState, ListJobs};

use crate::pages::prelude::*;

pub fn title(job: &Job) -> String {
    match job.summary.lines().next() {
        Some(line) if job.module == drover_model::jobs::SHELL => shorten(line, 80),
        line => shorten(format!("{} {}", job.module, line.unwrap_or_default()).trim(), 80),
    }
}

pub fn table(page: &Page<Job>, none: impl FnOnce() -> View) -> View {
    table_for(page, "", none)
}

/// With a `host`, each job opens at that one.
pub fn table_for(page: &Page<Job>, host: &str, none: impl FnOnce() -> View) -> View {
    let row = |job: &Job| {
        let source = job
            .step
            .as_ref()
            .map(|step| format!(", step {step}"))
            .or(job.cron_id.as_ref().map(|_| ", by a cron".into()));
        parts![
            link(&address::to(&format!("/jobs/{}", job.id), &[("host", host)]), code(title(job))),
            status(job.state.as_str()),
            job.target.as_ref().map(|target| span("code quiet", shorten(target, 30))),
            status::counts(&job.counts),
            quiet(parts![&job.owner, source]),
            ago(job.created_at),
        ]
    };
    list(page, &["Job", "State", "Target", "Hosts", "By", "Started"], row, none)
}

pub fn page() -> View {
    let [state, owner, host, cursor] = ["state", "owner", "host", "cursor"].map(param);
    let jobs = load(live::JOBS, move || ListJobs {
        state: word(state),
        owner: owner.get(),
        host: host.get(),
        cursor: cursor.get(),
        limit: Some(50),
    });
    let run =
        || button("Run a command", || address::go("/run")).class("primary").unless(lacks(Permission::Run));
    let none = move || {
        no_matches(&["state", "owner", "host"], || {
            empty("No jobs yet", "A job is one command or module call on a target.", run())
        })
    };
    stack![
        heading(None, "Jobs", "", parts![dynamic(move || run().view())]),
        filter_bar(vec![
            Field::state(JobState::ALL),
            Field::line("owner", "Owner"),
            Field::line("host", "Host")
        ]),
        panel(jobs.show(move |page| table(page, none))),
    ]
}
