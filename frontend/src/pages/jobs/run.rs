//! Starting a job: the form, its plan, and the confirmation.

use drover_display::snippets::{as_cli, as_curl};
use drover_model::batch::Rollout;
use drover_model::jobs::{CreateJob, GetJob, JobSpec, Preview, PreviewJob, SHELL};
use drover_model::overview::GetHostIndex;
use drover_model::target::Target;

use super::fields::{JobForm, described, spec_of};
use crate::pages::prelude::*;

const BATCHES_SHOWN: usize = 12;

pub fn page() -> View {
    let [target, module, from] = ["target", "module", "from"].map(|name| param(name).get_untracked());
    let body = match from {
        Some(id) => {
            load(live::ONCE, move || GetJob { id: id.clone(), ..GetJob::default() }).once_loaded(move |job| {
                let spec = spec_of(&job);
                editor(JobSpec { target: target.clone().unwrap_or(spec.target.clone()), ..spec })
            })
        }
        None => editor(JobSpec {
            target: target.unwrap_or_default(),
            module: module.unwrap_or_default(),
            ..JobSpec::default()
        }),
    };
    stack![heading(None, "Run", "", Vec::new()), body]
}

fn editor(first: JobSpec) -> View {
    let (job, attempt) = (JobForm::new(Values::default(), first), Attempt::default());
    for (name, default) in [("target", ""), ("module", SHELL)] {
        Effect::new(move || {
            address::set(
                name,
                &Some(job.values.text(name)).filter(|text| text != default).unwrap_or_default(),
            )
        });
    }
    let review = move || {
        attempt.make(
            job.spec().map(|spec| {
                call_then(PreviewJob { input: spec.clone() }, |preview| confirmation(spec, preview).open())
            }),
            || (),
        )
    };
    let fields = parts![
        job.show(),
        attempt.problem(),
        row![attempt.button("Review", "primary", || lacks(Permission::Run))]
    ];
    let origin = || leptos::prelude::window().location().origin().unwrap_or_default();
    let copying = parts![
        copy("Copy as CLI", move || job.spec().map(|spec| as_cli(&spec))).class("small"),
        copy("Copy as curl", move || job.spec().map(|spec| as_curl(&origin(), &spec))).class("small"),
    ];
    let line = dynamic(move || {
        job.spec().map_or_else(
            |_| text!["quiet"; "Fill in a target and what to run."],
            |spec| listing(&as_cli(&spec)),
        )
    });
    let beside = stack![
        card("Plan", Vec::new(), padded(parts![live_plan(job.values)])),
        card("From a shell", copying, padded(parts![line]))
    ];
    block("pair wide-first", parts![form("card padded stack", fields, review), beside])
}

fn plan(batches: &[u32], max_failures: Option<&str>) -> View {
    let total: u32 = batches.iter().sum();
    if batches.len() == 1 {
        return text![""; format!("{} at once.", count(total, "host"))];
    }
    let sizes = batches
        .iter()
        .take(BATCHES_SHOWN)
        .map(u32::to_string)
        .chain((batches.len() > BATCHES_SHOWN).then(|| "…".into()));
    let rule = match max_failures.unwrap_or("0") {
        "0" => "It stops at the first host that does not succeed.".into(),
        allowed => format!("It stops once more than {allowed} have not succeeded."),
    };
    stack![
        text![""; format!("{} in {} batches:", count(total, "host"), batches.len())],
        span("sequence", tags(sizes)),
        text!["quiet"; rule]
    ]
}

fn live_plan(values: Values) -> View {
    let found = load_if(live::HOSTS, move || {
        values.optional("target").filter(|text| text.parse::<Target>().is_ok()).map(|target| GetHostIndex {
            target: Some(target),
            runnable: Some(true),
            brief: None,
        })
    });
    dynamic(move || {
        let Some(total) = found.get().map(|index| index.names.len() as u32).filter(|total| *total > 0) else {
            return text!["quiet"; "The plan shows once the target matches a host."];
        };
        let [batch, max_failures] = ["batch", "max_failures"].map(|name| values.optional(name));
        match Rollout::new(batch.as_deref(), max_failures.as_deref(), total) {
            Ok(rollout) => plan(&rollout.sizes(), max_failures.as_deref()),
            Err(error) => text!["bad"; screens::sentence(&error.message)],
        }
    })
}

fn confirmation(spec: JobSpec, preview: Preview) -> Dialog {
    let (hosts, input, key) = (count(preview.total, "host"), spec.clone(), api::fresh_key());
    let what = if spec.module == SHELL { "this command" } else { &spec.module };
    let verb = if preview.approval_rules.is_empty() {
        format!("Run on {hosts}")
    } else {
        format!("Ask for approval for {hosts}")
    };
    let dialog = Dialog::new(&format!("Run {what} on {hosts}?"), &some_of(&preview.hosts, 12));
    let body = move || {
        let warning = |names: &[String], text: &str| {
            (!names.is_empty()).then(|| text!["notice warn"; format!("{text}: {}.", some_of(names, 5))])
        };
        stack![
            described(&spec),
            plan(&preview.batches, spec.max_failures.as_deref()),
            warning(&preview.offline, "Offline now"),
            warning(&preview.approval_rules, "A second person must approve it, under"),
        ]
    };
    let start = move |_| {
        Ok(call_then(CreateJob { input: input.clone(), wait: None, idempotency_key: key.clone() }, |job| {
            address::go(&format!("/jobs/{}", job.id))
        }))
    };
    dialog.body(body).without_reason().submit(&verb, start)
}
