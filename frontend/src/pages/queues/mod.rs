//! Runs of queues, and the saved ones.

pub mod editor;
mod history;
pub mod one;
mod steps;

use drover_model::queues::{ListQueueDefinitions, ListQueues, Queue, QueueDefinition, QueueState};

use crate::pages::prelude::*;

pub fn page() -> View {
    stack![
        heading(None, "Queues", "", parts![dynamic(|| new().view())]),
        tabs((), &[("Runs", |()| runs()), ("Saved", |()| saved())])
    ]
}

fn may_not_write() -> Option<String> {
    lacks_all(Permission::ManageQueues).and(lacks(Permission::Run))
}

fn new() -> Button {
    button("New queue", || address::go("/queues/new")).class("primary").unless(may_not_write())
}

pub fn title(queue: &Queue) -> String {
    queue.name.as_deref().map_or("Unnamed queue".into(), |name| shorten(name, 80))
}

fn runs() -> View {
    let [state, name, cursor] = ["state", "name", "cursor"].map(param);
    let queues = load(live::QUEUES, move || ListQueues {
        waiting: None,
        state: word(state),
        name: name.get(),
        cursor: cursor.get(),
        limit: Some(50),
    });
    let row = |queue: &Queue| {
        let by = parts![&queue.owner, queue.cron_id.as_ref().map(|_| ", by a cron")];
        parts![
            link(&format!("/queues/{}", queue.id), title(queue)),
            status(queue.state.as_str()),
            quiet(by),
            ago(queue.created_at),
            time::between(queue.created_at, queue.ended_at)
        ]
    };
    let none = || {
        no_matches(&["state", "name"], || {
            empty(
                "No queue has run yet",
                "A queue is steps that depend on one another, such as build, ship and roll back.",
                new(),
            )
        })
    };
    let states = QueueState::ALL.iter().filter(|state| **state != QueueState::Draft);
    stack![
        filter_bar(vec![Field::state(states), Field::line("name", "Name")]),
        panel(queues.show(move |page| list(page, &["Queue", "State", "By", "Started", "Took"], row, none))),
    ]
}

fn saved() -> View {
    let cursor = param("cursor");
    let definitions = load(live::CONFIG, move || ListQueueDefinitions { cursor: cursor.get(), limit: None });
    let row = |saved: &QueueDefinition| {
        parts![
            link(&format!("/queues/saved/{}", address::encode(&saved.name)), &saved.name),
            saved.version,
            &saved.saved_by,
            ago(saved.saved_at)
        ]
    };
    let none = || {
        empty(
            "No queue has been saved",
            "A saved queue has a name and versions, and others can be allowed to run just that.",
            new(),
        )
    };
    panel(definitions.show(move |page| list(page, &["Name", "Version", "Saved by", "When"], row, none)))
}
