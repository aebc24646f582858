//! One run of a queue: what it is, and what can be done to it.

use drover_display::yaml;
use drover_model::jobs::Consent;
use drover_model::queues::{
    ApproveQueue, GetQueue, LostAs, Queue, QueueState, ResumeQueue, Resumption, StepState, StopQueue,
};

use super::{history, steps, title};
use crate::pages::approvals;
use crate::pages::prelude::*;

pub fn page(id: String) -> View {
    let queue = load(live::QUEUES.of(&id), move || GetQueue { id: id.clone(), ..GetQueue::default() });
    let sections: &[Tab<Remote<Queue>>] =
        &[("Graph", steps::graph), ("Timeline", steps::timeline), ("History", history::grid), ("File", file)];
    queue.once_loaded(move |_| stack![queue.show(top), tabs(queue, sections)])
}

fn text_of(queue: &Queue) -> String {
    queue.spec.as_ref().map(yaml::of_queue).unwrap_or_default()
}

fn scope(queue: &Queue) -> View {
    let values = (!queue.values.is_empty()).then(|| tags(pair_texts(&queue.values)));
    stack![
        facts(vec![
            ("Hosts", some(some_of(queue.hosts.iter().flatten(), 50))),
            ("Values", values),
            ("Reason", queue.reason.as_ref().map(Part::view))
        ]),
        listing(&text_of(queue))
    ]
}

fn file(queue: Remote<Queue>) -> View {
    let queue = queue.get().unwrap_or_default();
    let edit = link_button(
        "button small",
        &address::to("/queues/new", &[("from", &queue.id)]),
        "Open in the editor",
    );
    card("As it was submitted", parts![edit], padded(parts![scope(&queue)]))
}

fn top(queue: &Queue) -> View {
    let (id, steps) = (StoredValue::new(queue.id.clone()), queue.steps.as_deref().unwrap_or_default());
    let of = |is_wanted: fn(StepState) -> bool| steps.iter().filter(|step| is_wanted(step.state)).count();
    let (name, hosts, open) = (
        StoredValue::new(title(queue)),
        count(queue.hosts.iter().flatten().count(), "host"),
        of(|state| !state.is_final()),
    );
    let scale = StoredValue::new(format!(
        "{} on up to {hosts}",
        count(if open > 0 { open } else { of(|state| state != StepState::Succeeded) }, "step")
    ));
    let stop = move |label: &'static str| {
        asking(label, move || {
            let id = id.get_value();
            Dialog::new(
                &format!("{label} {}?", name.get_value()),
                &format!("This cancels {}. Running commands are ended.", scale.get_value()),
            )
            .submit(&format!("{label} the queue"), move |_| {
                Ok(call(StopQueue { id: id.clone(), wait: None }))
            })
            .dangerous()
        })
    };
    let resume = asking("Resume", move || {
        let (id, verdict) = (
            id.get_value(),
            Field::choice("lost", "Hosts whose result was lost", Some("there are none"), LostAs::ALL)
                .hint("Find out what happened there first."),
        );
        Dialog::new(
            &format!("Resume {}?", name.get_value()),
            &format!("This runs what has not succeeded: {}.", scale.get_value()),
        )
        .fields(vec![verdict])
        .submit("Resume the queue", move |values| {
            Ok(call(ResumeQueue {
                id: id.clone(),
                input: Some(Resumption { lost: values.word("lost") }),
                wait: None,
            }))
        })
    });
    let can_resume = matches!(queue.state, QueueState::Paused | QueueState::Failed | QueueState::Cancelled);
    let actions = parts![
        stop("Stop").unless(lacks(Permission::Run)).only_if(!queue.state.is_final(), "The queue has ended."),
        resume
            .unless(lacks(Permission::Run))
            .only_if(can_resume, "Only a paused, failed or cancelled queue can be resumed."),
    ];
    let decisions = || {
        let seen = std::sync::Arc::new(queue.clone());
        let approve = asking("Approve", move || {
            let (seen, id, input) = (
                seen.clone(),
                id.get_value(),
                Some(Consent { fingerprint: seen.approval.clone().map(|approval| approval.fingerprint) }),
            );
            Dialog::new(
                &format!("Approve {}?", name.get_value()),
                &format!("It starts at once: {}.", scale.get_value()),
            )
            .body(move || scope(&seen))
            .submit("Approve the queue", move |_| {
                Ok(call(ApproveQueue { id: id.clone(), input: input.clone(), wait: None }))
            })
        });
        parts![
            stop("Reject").unless(lacks(Permission::Approve)),
            approve.class("primary").unless(approvals::may_not_approve(&queue.owner))
        ]
    };
    let saved = queue.definition.as_ref().map(|name| {
        parts![
            " · ",
            link(
                &format!("/queues/saved/{}", address::encode(name)),
                format!("{name}, version {}", joined(queue.version))
            )
        ]
    });
    let cron = queue.cron_id.as_ref().map(|id| parts![" · ", link(&format!("/crons/{id}"), "its cron")]);
    let waiting = steps.iter().find(|step| step.state == StepState::Waiting);
    let totals = StepState::ALL
        .iter()
        .map(|state| (state.as_str(), steps.iter().filter(|step| step.state == *state).count() as u32));
    stack![
        heading(
            Some(("Queues", "/queues")),
            &title(queue),
            status::announced("State of the queue", queue.state.as_str()),
            actions
        ),
        text!["quiet"; &queue.owner, " started it ", ago(queue.created_at), " · ", time::between(queue.created_at, queue.ended_at), saved, cron],
        block(
            "row counts",
            parts![
                span("strong", count(steps.len(), "step")),
                totals
                    .filter(|(_, count)| *count > 0)
                    .map(|(state, count)| status::counted(state, count))
                    .collect::<Vec<_>>()
            ]
        ),
        queue.note.as_ref().map(|note| text!["notice warn"; screens::sentence(note)]),
        approvals::notice(&queue.approval, queue.state == QueueState::AwaitingApproval, decisions),
        waiting.map(|step| block(
            "notice warn row",
            parts![
                span("grow", format!("The step {} waits for a person.", step.id)),
                steps::confirm(&queue.id, step)
            ]
        )),
    ]
}
