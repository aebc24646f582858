//! Making or changing a cron. Its rule is checked, and told in words, as it is typed.

use drover_display::yaml;
use drover_model::Error;
use drover_model::crons::{
    CreateCron, Cron, CronChange, CronMode, CronSpec, DEFAULT_LATENESS_S, GetCron, Overlap, PreviewCron,
    UpdateCron,
};
use drover_model::jobs::JobSpec;
use drover_model::overview::GetHostIndex;
use drover_model::queues::{CheckQueue, QueueCheck, QueueSpec, QueueText};
use leptos::prelude::*;

use crate::pages::jobs::fields::{JobForm, described};
use crate::pages::prelude::*;
use crate::ui::View;

const UTC: &str = "UTC";

pub fn page(id: Option<String>) -> View {
    match id {
        Some(id) => load(live::ONCE, move || GetCron { id: id.clone() })
            .once_loaded(|cron| editor(Some((*cron).clone()))),
        None => editor(None),
    }
}

fn editor(before: Option<Cron>) -> View {
    let first = before.clone().unwrap_or(Cron {
        rule: "30 2 * * *".into(),
        zone: UTC.into(),
        lateness_s: DEFAULT_LATENESS_S,
        ..Cron::default()
    });
    let (values, attempt, before) = (Values::default(), Attempt::default(), StoredValue::new(before));
    let job = JobForm::new(values, first.job.clone().unwrap_or_default());
    let when = vec![
        Field::line("name", "Name").value(&first.name).example("nightly-backup"),
        Field::line("rule", "Rule").value(&first.rule).hint("Minute, hour, day, month, weekday; or @daily."),
        Field::suggesting("zone", "Zone", time::zones()).value(&first.zone),
    ];
    let policies = vec![
        Field::choice("mode", "Fired by", None, CronMode::ALL)
            .value(first.mode)
            .hint("An agent fires it even with no scheduler in reach."),
        Field::choice("overlap", "On overlap", None, Overlap::ALL)
            .value(first.overlap)
            .hint("If the run before has not ended."),
        Field::line("lateness", "Missed after")
            .value(time::duration(first.lateness_s))
            .hint("If it cannot start on time."),
        Field::line("splay", "Splay")
            .value(time::duration(first.splay_s))
            .hint("Spreads the starts over this time."),
    ];
    let catch_up = Field::check("catch_up", "Catch up on missed slots").value(first.catch_up);
    let kind = Field::choice("kind", "It starts", None, ["a job", "a queue"])
        .value(if first.queue.is_some() { "a queue" } else { "a job" });
    values.set("queue", &first.queue.as_ref().map(yaml::of_queue).unwrap_or_default());
    let is_queue = move || values.text("kind") == "a queue";
    let queue_field = move || {
        Field::area("queue", "Queue file")
            .example("definition: deploy")
            .hint("The name of a saved queue as `definition`, or the steps themselves.")
            .show(values)
    };
    let review = move || {
        let ask = move |queue: Option<QueueSpec>| {
            // The page may have been left while its queue was checked.
            let Some(before) = before.try_get_value() else { return Ok(()) };
            spec(values, queue.is_none().then_some(job), queue).map(|spec| confirmation(spec, before).open())
        };
        if !is_queue() {
            return attempt.report(ask(None));
        }
        let checked = move |check: QueueCheck| {
            request_animation_frame(move || {
                attempt.report(check.problem.map_or_else(|| ask(check.spec), |why| Err(Error::invalid(why))))
            })
        };
        attempt.make(
            Ok(call_then(CheckQueue { input: QueueText { text: values.exact("queue") } }, checked)),
            || (),
        );
    };
    let fields = parts![
        card("When", Vec::new(), padded(parts![grid(values, when), meaning(values)])),
        card(
            "What",
            Vec::new(),
            padded(parts![
                kind.show(values),
                keyed(
                    move || is_queue().to_string(),
                    move || if is_queue() { queue_field() } else { job.show() }
                )
            ])
        ),
        card("Mode and policies", Vec::new(), padded(parts![grid(values, policies), catch_up.show(values)])),
        attempt.problem(),
        row![attempt.button("Review", "primary", || lacks(Permission::Run))],
    ];
    let title = before.get_value().map_or("New cron".into(), |cron| format!("Edit {}", cron.name));
    block(
        "stack narrow",
        parts![heading(Some(("Crons", "/crons")), &title, "", Vec::new()), form("stack", fields, review)],
    )
}

fn meaning(values: Values) -> View {
    let zone = move || values.optional("zone").unwrap_or(UTC.into());
    let firings = load(live::ONCE, move || PreviewCron {
        rule: values.text("rule"),
        zone: Some(zone()),
        ..PreviewCron::default()
    });
    let said = dynamic(move || match firings.outcome() {
        None => screens::loading(),
        Some(Err(error)) => text!["bad"; screens::sentence(&error.message)],
        Some(Ok(firings)) => {
            let times = firings
                .items
                .iter()
                .map(|at| row![span("grow", time::in_zone(*at, &untrack(zone))), quiet(ago(*at))]);
            parts![text!["strong"; &firings.words], times.collect::<Vec<_>>()].view()
        }
    });
    view! { <div class="meaning" role="status" aria-label="Meaning of the rule">{said}</div> }.into_any()
}

fn spec(values: Values, job: Option<JobForm>, queue: Option<QueueSpec>) -> Result<CronSpec> {
    Ok(CronSpec {
        name: values.optional("name"),
        rule: values.text("rule"),
        zone: values.optional("zone").or(Some(UTC.into())),
        mode: values.word("mode"),
        job: job.map(JobForm::spec).transpose()?,
        queue,
        overlap: values.word("overlap"),
        lateness_s: values.seconds("lateness")?.or(Some(DEFAULT_LATENESS_S)),
        catch_up: Some(values.flag("catch_up")),
        splay_s: values.seconds("splay")?.or(Some(0)),
        paused: None,
    })
}

pub fn matched(job: &JobSpec) -> View {
    let asked = GetHostIndex { target: Some(job.target.clone()), runnable: Some(true), brief: None };
    let hosts = load(live::ONCE, move || asked.clone());
    dynamic(move || {
        hosts.get().map(|index| text![""; format!("It matches {} now: {}.", count(index.names.len(), "host"), some_of(&index.names, 8))]).view()
    })
}

fn confirmation(spec: CronSpec, before: Option<Cron>) -> Dialog {
    let (shown, verb) = (spec.clone(), if before.is_some() { "Save" } else { "Add" });
    let body = move || {
        stack![
            shown.job.as_ref().map(described),
            shown.queue.as_ref().map(|queue| listing(&yaml::of_queue(queue))),
            shown.job.as_ref().map(matched)
        ]
    };
    let text = format!("It fires by `{}` in {}, with your rights.", spec.rule, joined(&spec.zone));
    Dialog::new(&format!("{verb} {}?", spec.name.as_deref().unwrap_or("this cron")), &text)
        .body(body)
        .without_reason()
        .submit(&format!("{verb} the cron"), move |_| {
            let open = |cron: Cron| address::go(&format!("/crons/{}", cron.id));
            let Some(before) = &before else {
                return Ok(call_then(CreateCron { input: spec.clone() }, open));
            };
            let CronSpec {
                name,
                rule,
                zone,
                mode,
                job,
                queue,
                overlap,
                lateness_s,
                catch_up,
                splay_s,
                paused,
            } = spec.clone();
            let input = CronChange {
                name,
                rule: Some(rule),
                zone,
                mode,
                job,
                queue,
                overlap,
                lateness_s,
                catch_up,
                splay_s,
                paused,
                version: Some(before.version),
            };
            Ok(call_then(UpdateCron { id: before.id.clone(), input }, open))
        })
}
