//! Webhooks, and how their deliveries went.

use drover_model::system::{
    CreateWebhook, Delivery, ListDeliveries, ListWebhooks, NewWebhook, RemoveWebhook, Webhook, WebhookEvent,
};

use crate::pages::prelude::*;

fn add() -> Button {
    let dialog = || {
        let events = WebhookEvent::ALL.iter().map(|event| {
            Field::check(event.as_str(), &event.as_str().replace('_', " "))
                .value(!event.as_str().ends_with("_ended"))
        });
        let fields = [Field::line("url", "URL").example("https://hooks.example/drover")]
            .into_iter()
            .chain(events)
            .collect();
        Dialog::new("Add a webhook", "It is told of the events that you tick.").fields(fields).submit(
            "Add the webhook",
            |values| {
                let input = NewWebhook {
                    url: values.text("url"),
                    events: Some(
                        WebhookEvent::ALL
                            .iter()
                            .copied()
                            .filter(|event| values.flag(event.as_str()))
                            .collect(),
                    ),
                };
                Ok(call_then(CreateWebhook { input }, |made| {
                    Dialog::reveal(
                        "Its signing secret",
                        "Check each delivery with this. It is shown only this once.",
                        made.secret.unwrap_or_default(),
                    )
                }))
            },
        )
    };
    asking("Add a webhook", dialog).class("primary").unless(lacks_all(Permission::ManageSettings))
}

pub fn page() -> View {
    let webhooks = load(live::CONFIG, || ListWebhooks { cursor: None, limit: ALL });
    let row = |webhook: &Webhook| {
        let (id, title) = (webhook.id.clone(), format!("Remove the webhook at {}?", webhook.origin));
        let remove = asking("Remove", move || {
            let id = id.clone();
            Dialog::new(&title, "What it has yet to deliver is dropped.")
                .submit("Remove the webhook", move |_| Ok(call(RemoveWebhook { id: id.clone() })))
                .dangerous()
        });
        parts![
            link(&format!("/webhooks/{}", webhook.id), &webhook.origin),
            tags(webhook.events.iter().map(|event| event.as_str())),
            &webhook.created_by,
            ago(webhook.created_at),
            remove.class("small")
        ]
    };
    let none = || {
        empty(
            "No webhooks yet",
            "A webhook tells another system when work fails, a host goes offline or an approval waits.",
            add(),
        )
    };
    stack![
        heading(None, "Webhooks", "", parts![dynamic(|| add().view())]),
        panel(webhooks.show(move |page| list(
            page,
            &["Receiver", "Events", "Added by", "When", ""],
            row,
            none
        )))
    ]
}

pub fn deliveries(id: String) -> View {
    let cursor = param("cursor");
    let deliveries =
        load(live::CONFIG, move || ListDeliveries { id: id.clone(), cursor: cursor.get(), limit: Some(50) });
    let row = |delivery: &Delivery| {
        parts![
            code(delivery.event.as_str()),
            status(delivery.state.as_str()),
            ago(delivery.created_at),
            delivery.attempts,
            delivery.next_attempt_at.map(ago),
            delivery.last_error.as_ref().map(quiet)
        ]
    };
    let none = || {
        empty(
            "Nothing has been sent",
            "None of its events has happened in the last week.",
            link_button("button", "/webhooks", "Back to the webhooks"),
        )
    };
    stack![
        heading(Some(("Webhooks", "/webhooks")), "Deliveries", "", Vec::new()),
        panel(deliveries.show(move |page| list(
            page,
            &["Event", "State", "When", "Attempts", "Next attempt", "Last error"],
            row,
            none
        ))),
    ]
}
