//! A run's steps: as a graph in which each opens its hosts and output, and as a timeline.

use drover_model::Timestamp;
use drover_model::queues::{ConfirmStep, Queue, Step, StepState};

use crate::pages::jobs::results;
use crate::pages::prelude::*;
use crate::ui::graph::Paint;

const ROW_PX: usize = 32;
const SUBJECTS_SHOWN: usize = 300;
/// The first of these that any subject is in stands for the step.
const MOST_TELLING: [StepState; 9] = {
    use StepState::*;
    [Failed, Lost, Waiting, Retrying, Running, Pending, Cancelled, Succeeded, Skipped]
};

/// One step, for each subject.
fn lanes(queue: &Queue, at: usize) -> impl Iterator<Item = &Step> + Clone {
    let steps = queue.spec.as_ref().map_or(1, |spec| spec.steps().len().max(1));
    queue.steps.iter().flatten().skip(at).step_by(steps)
}

fn most_telling(queue: &Queue, at: usize) -> Option<&Step> {
    lanes(queue, at).min_by_key(|step| MOST_TELLING.iter().position(|state| *state == step.state))
}

/// By the steps' places in the file.
pub fn paints(queue: &Queue) -> Vec<Paint> {
    let paint = |at: usize| {
        let step = most_telling(queue, at)?;
        let more = match (&step.subject, step.started_at.zip(step.ended_at)) {
            (Some(_), _) => format!(
                "{}/{}",
                lanes(queue, at).filter(|other| other.state == step.state).count(),
                lanes(queue, at).count()
            ),
            (None, times) => times.map(|(start, end)| time::between(start, Some(end))).unwrap_or_default(),
        };
        Some((step.state.as_str(), more))
    };
    (0..queue.spec.as_ref().map_or(0, |spec| spec.steps().len())).filter_map(paint).collect()
}

fn href(queue_id: &str, step: &Step) -> String {
    address::to(
        &format!("/queues/{queue_id}"),
        &[("step", &step.id), ("subject", step.subject.as_deref().unwrap_or_default())],
    )
}

pub fn confirm(queue_id: &str, step: &Step) -> Button {
    let operation =
        ConfirmStep { id: queue_id.into(), step: step.id.clone(), subject: step.subject.clone(), wait: None };
    let dialog = move || {
        let (operation, subject) = (
            operation.clone(),
            operation.subject.as_ref().map(|name| format!(" for {name}")).unwrap_or_default(),
        );
        Dialog::new(
            &format!("Let the step {} go on{subject}?", operation.step),
            "The steps that need it follow.",
        )
        .submit("Confirm the step", move |_| Ok(call(operation.clone())))
    };
    asking("Confirm", dialog).class("primary").unless(lacks(Permission::Run))
}

pub fn graph(queue: Remote<Queue>) -> View {
    let ([id, subject], spec) = (
        ["step", "subject"].map(param),
        queue.get().and_then(|queue| queue.spec.clone()).unwrap_or_default(),
    );
    let picture = graph::graph(&spec, Some(Memo::new(move |_| paints(&queue.get().unwrap_or_default()))));
    // With none chosen, a failure is open on arrival.
    let chosen = Memo::new(move |_| {
        let (queue, id) = (queue.get()?, id.get());
        let is_bad = |at: &usize| {
            most_telling(&queue, *at)
                .is_some_and(|step| matches!(step.state, StepState::Failed | StepState::Lost))
        };
        let at = spec
            .steps()
            .iter()
            .position(|step| Some(&step.id) == id.as_ref())
            .or_else(|| (0..spec.steps().len()).find(is_bad))?;
        let step = lanes(&queue, at)
            .find(|step| step.subject.is_some() && step.subject == subject.get())
            .or(most_telling(&queue, at))?;
        Some((at, step.clone()))
    });
    let about = dynamic(move || match (queue.get(), chosen.get()) {
        (Some(queue), Some((at, step))) => step_card(&queue, at, &step),
        _ => text!["quiet"; "Choose a step to see its hosts and output."],
    });
    let job_id = Memo::new(move |_| chosen.get()?.1.job_id);
    let output = move || {
        let with_outcomes = job_id.get().map(|id| (results::load(id.clone()), id));
        with_outcomes
            .map(|(outcomes, id)| {
                stack![
                    panel(padded(parts![results::totals(id.clone(), outcomes)])),
                    results::groups(id, outcomes)
                ]
            })
            .view()
    };
    stack![panel(picture), about, keyed(move || job_id.get().unwrap_or_default(), output)]
}

fn step_card(queue: &Queue, at: usize, step: &Step) -> View {
    let spec = queue.spec.as_ref().and_then(|spec| spec.steps().get(at)).cloned().unwrap_or_default();
    let squares = lanes(queue, at).take(SUBJECTS_SHOWN).filter_map(|lane| {
        Some(status::square(lane.state.as_str(), lane.subject.as_ref()?, href(&queue.id, lane)))
    });
    let attempts = step.job_ids.iter().zip(1..).map(|(id, number)| {
        link(
            &format!("/jobs/{id}"),
            if step.job_ids.len() == 1 { "Open the job".into() } else { format!("Attempt {number}") },
        )
    });
    let about = facts(vec![
        ("Subjects", step.subject.as_ref().map(|_| block("map", squares.collect()))),
        ("Subject", step.subject.as_deref().map(host_link)),
        ("Runs", spec.run.as_deref().map(listing).or(spec.module.as_ref().map(code))),
        ("Needs", spec.needs.as_ref().map(tags)),
        ("Started", step.started_at.map(ago)),
        ("Confirmed by", step.confirmed_by.as_ref().map(Part::view)),
        ("Note", step.note.as_deref().map(|note| screens::sentence(note).view())),
    ]);
    let go_on = (step.state == StepState::Waiting).then(|| confirm(&queue.id, step).class("small"));
    card(
        format!("Step {}", step.id),
        parts![attempts.collect::<Vec<_>>(), go_on, status(step.state.as_str())],
        padded(parts![about]),
    )
}

pub fn timeline(queue: Remote<Queue>) -> View {
    let span_of_run = Memo::new(move |_| {
        queue.get().map_or_else(Default::default, |queue| {
            (queue.created_at, queue.ended_at.unwrap_or_else(time::now))
        })
    });
    let total = Memo::new(move |_| queue.get().map_or(0, |queue| queue.steps.as_ref().map_or(0, Vec::len)));
    let row = move |at: usize| {
        let ((began, end), queue) = (span_of_run.get(), queue.get().unwrap_or_default());
        let Some(step) = queue.steps.as_ref().and_then(|steps| steps.get(at)) else {
            return None::<View>.view();
        };
        let share =
            |at: Timestamp| ((at.0 - began.0) as f64 / (end.0 - began.0).max(1) as f64).clamp(0.0, 1.0);
        let took = step.started_at.map(|start| time::between(start, step.ended_at));
        let mark = step.started_at.map(|start| {
            charts::mark(
                status::look(step.state.as_str()).1.into(),
                joined(&took),
                share(start),
                share(step.ended_at.unwrap_or(end)) - share(start),
            )
        });
        let name = link(
            &href(&queue.id, step),
            parts![&step.id, step.subject.as_ref().map(|subject| format!(" ({subject})"))],
        );
        block(
            "time-line",
            parts![name, block("track", parts![mark]), quiet(took), status(step.state.as_str())],
        )
    };
    let axis = dynamic(move || {
        let (began, end) = span_of_run.get();
        let ticks = (0..=2).map(|half| time::took((end.0 - began.0).max(0) as u64 * half / 2)).collect();
        block(
            "time-line headers",
            parts![span("", "Step"), charts::axis(ticks), span("", "Took"), span("", "State")],
        )
    });
    panel(parts![
        axis,
        Scroller::new(ROW_PX, total.into()).show("", "region", "Timeline of steps".into(), false, row)
    ])
}
