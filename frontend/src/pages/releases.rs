//! Which versions run, the rollouts, and the releases. Publishing needs the operator's key, so only the CLI does it.

use drover_model::jobs::{CreateJob, Job, JobSpec};
use drover_model::releases::{
    self, CancelSchedulerRollout, Component, DEFAULT_BATCH, DesiredVersion, GetVersions, ListReleases,
    NewDesiredVersion, NewSchedulerRollout, Release, RemoveDesiredVersion, SchedulerRollout,
    SetDesiredVersion, StartSchedulerRollout, VersionCount,
};
use drover_model::system::ListSchedulers;

use crate::pages::prelude::*;

const ROLLBACK: &str =
    "One whose new build does not come back goes on with its old one, and the rest are left alone.";

fn agents_dialog(title: &str, text: &str) -> Dialog {
    let fields = vec![
        Field::target("target", "Target").value("*"),
        Field::line("batch", "Batches").value(DEFAULT_BATCH),
    ];
    Dialog::new(title, &format!("{text} {ROLLBACK}")).fields(fields)
}

fn actions(Release { component, version, .. }: &Release) -> Vec<View> {
    let (version, for_admins) = (StoredValue::new(version.clone()), lacks_all(Permission::ManageSettings));
    if *component == Component::Server {
        let dialog = move || {
            let text = format!("Each restarts in turn, the leader last. No command is stopped. {ROLLBACK}");
            Dialog::new(&format!("Update the schedulers to {}?", version.get_value()), &text).submit(
                "Update them",
                move |_| {
                    Ok(call(StartSchedulerRollout {
                        input: NewSchedulerRollout { version: version.get_value(), within_s: None },
                    }))
                },
            )
        };
        return parts![asking("Roll out", dialog).class("small").unless(for_admins)];
    }
    let roll_out =
        move || {
            agents_dialog(&format!("Update agents to {}?", version.get_value()), "No command is stopped.")
                .submit("Update them", move |values| {
                    let input = JobSpec {
                        batch: values.optional("batch"),
                        ..releases::rollout(&version.get_value(), &values.text("target"), None)
                    };
                    Ok(call(CreateJob { input, ..CreateJob::default() }))
                })
        };
    let desire = move || {
        let text = "Each host of the target is updated now, or when it is next online.";
        agents_dialog(&format!("Keep agents at {}?", version.get_value()), text).submit(
            "Keep them at it",
            move |values| {
                let (target, batch) = (Some(values.text("target")), values.optional("batch"));
                Ok(call(SetDesiredVersion {
                    input: NewDesiredVersion { version: version.get_value(), target, batch, within_s: None },
                }))
            },
        )
    };
    parts![
        asking("Roll out", roll_out).class("small").unless(lacks(Permission::Run)),
        asking("Keep at this", desire).class("small").unless(for_admins)
    ]
}

fn desired(DesiredVersion { version, target, problem, .. }: &DesiredVersion) -> View {
    let clear = asking("Clear", || {
        Dialog::new("Desire no version?", "Hosts stay as they are.")
            .submit("Clear it", |_| Ok(call(RemoveDesiredVersion {})))
    });
    let stop = problem.as_ref().map(|why| alert(&format!("It has stopped: {why}")));
    card(
        "Desired version",
        parts![clear.class("small").unless(lacks_all(Permission::ManageSettings))],
        padded(parts![span("row", parts![code(version), "on", code(target)]), stop]),
    )
}

fn rollout_row(job: &Job) -> Vec<View> {
    let shares: Vec<_> = job.counts.0.iter().map(|(state, count)| (state.as_str(), *count)).collect();
    let progress = stack![charts::bar(&shares), status::counts(&job.counts)];
    parts![
        link(&format!("/jobs/{}", job.id), &job.summary),
        status(job.state.as_str()),
        progress,
        &job.owner,
        ago(job.created_at)
    ]
}

fn scheduler_rollout(rollout: &SchedulerRollout) -> View {
    let cancel = asking("Cancel", || {
        Dialog::new("Update no more schedulers?", "One that has begun goes on.")
            .submit("Cancel the rest", |_| Ok(call(CancelSchedulerRollout {})))
    });
    let cancel = cancel
        .class("small")
        .unless(lacks_all(Permission::ManageSettings))
        .only_if(!rollout.state.is_final(), "It has ended.");
    let rows = rollout.schedulers.iter().map(|one| {
        parts![code(&one.address), &one.from_version, status(one.state.as_str()), one.error.clone()]
    });
    card(
        format!("Schedulers to {}", rollout.version),
        parts![status(rollout.state.as_str()), cancel],
        table(&["Scheduler", "From", "State", "Problem"], rows.collect()),
    )
}

pub fn page() -> View {
    let schedulers = load(live::CLUSTER, || ListSchedulers { cursor: None, limit: ALL });
    let versions = load(live::VERSIONS, || GetVersions {}).show(move |versions| {
        let of_agents = versions.agents.iter().map(|VersionCount { version, platform, hosts, online }| {
            parts![
                format!("Agent, {platform}"),
                code(version),
                format!("{}, {online} online", count(*hosts, "host"))
            ]
        });
        let schedulers = schedulers.get().unwrap_or_default();
        let of_schedulers =
            schedulers.items.iter().map(|one| parts!["Scheduler", code(&one.version), &one.address]);
        let rollouts: Vec<_> = versions.agent_rollouts.iter().map(rollout_row).collect();
        stack![
            card(
                "Versions in use",
                Vec::new(),
                table(&["Program", "Version", "Where"], of_schedulers.chain(of_agents).collect())
            ),
            versions.desired.as_ref().map(desired),
            (!rollouts.is_empty()).then(|| card(
                "Rollouts to agents",
                Vec::new(),
                table(&["Version", "State", "Hosts", "By", "Started"], rollouts)
            )),
            versions.scheduler_rollout.as_ref().map(scheduler_rollout)
        ]
    });
    let published = load(live::CONFIG, || ListReleases { cursor: None, limit: ALL }).show(|page| {
        if page.items.is_empty() {
            let steps = "drover release keygen release.key\ndrover release publish drover-agent --component agent --version V --key release.key";
            return panel(empty("No releases yet", "A release is signed with a key that you hold and the scheduler does not.", listing(steps)));
        }
        let row = |release: &Release| {
            let Release { component, version, platform, published_at, published_by, .. } = release;
            parts![component.as_str(), code(version), platform, published_by, ago(*published_at), span("row", actions(release))]
        };
        card("Published", Vec::new(), table(&["Component", "Version", "Platform", "By", "When", ""], page.items.iter().map(row).collect()))
    });
    stack![heading(None, "Releases", "", Vec::new()), versions, published]
}
