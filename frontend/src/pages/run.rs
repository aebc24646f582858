//! Starting a command, with a live preview of where it will run.

use drover_model::hosts::ListHosts;
use drover_model::jobs::{CreateJob, JobSpec, PreviewJob, SHELL};
use drover_model::{Error, names};
use leptos::prelude::*;
use leptos::task::spawn_local;
use leptos_router::hooks::{use_navigate, use_query_map};

use crate::api;
use crate::live::Live;
use crate::ui::{Problem, TextField};

fn given(field: RwSignal<String>) -> Option<String> {
    Some(field.get().trim().to_owned()).filter(|text| !text.is_empty())
}

#[component]
pub fn RunPage() -> impl IntoView {
    let (live, navigate) = (expect_context::<Live>(), StoredValue::new_local(use_navigate()));
    let target = RwSignal::new(use_query_map().get_untracked().get("target").unwrap_or_default());
    let [command, run_as, batch, reason] = [(); 4].map(|()| RwSignal::new(String::new()));
    let spec = Memo::new(move |_| JobSpec {
        target: target.get(),
        module: SHELL.into(),
        params: Some([("command".into(), command.get())].into()),
        run_as: given(run_as),
        batch: given(batch),
        reason: given(reason),
        ..JobSpec::default()
    });
    // One key for each version of the form, so a double click or a retry starts one job.
    let key = Memo::new(move |_| spec.with(|_| format!("{}{}", js_sys::Date::now(), js_sys::Math::random())));
    let (plan, error) = (RwSignal::new(None), RwSignal::<Option<Error>>::new(None));
    Effect::new(move || {
        spec.track();
        plan.set(None);
        error.set(None);
    });

    let review = move |event: leptos::ev::SubmitEvent| {
        event.prevent_default();
        let input = spec.get_untracked();
        spawn_local(async move {
            let outcome = api::call(PreviewJob { input: input.clone() }).await;
            if spec.try_get_untracked() == Some(input) {
                plan.set(outcome.clone().ok());
                error.set(outcome.err());
            }
        });
    };
    let run = move |_| {
        let operation =
            CreateJob { input: spec.get_untracked(), wait: None, idempotency_key: Some(key.get_untracked()) };
        spawn_local(async move {
            match api::call(operation).await {
                Ok(job) => {
                    _ = navigate
                        .try_with_value(|navigate| navigate(&format!("/jobs/{}", job.id), Default::default()))
                }
                Err(refusal) => _ = error.try_set(Some(refusal)),
            }
        });
    };
    let matches = LocalResource::new(move || {
        live.hosts.track();
        let target = given(target);
        async move {
            Some(
                api::call(ListHosts {
                    target: Some(target?),
                    mismatched: None,
                    cursor: None,
                    limit: Some(12),
                })
                .await,
            )
        }
    });
    let matching = move || match matches.get().flatten() {
        None => "A name, a pattern or a label: web-1, web-* and env=prod, or * for all.".into(),
        Some(Err(error)) => error.message,
        Some(Ok(page)) if page.items.is_empty() => "No host matches.".into(),
        Some(Ok(page)) => format!(
            "Matches {}{}",
            names::some_of(page.items.iter().map(|host| &host.name), 12),
            page.next.map_or("", |_| " and more")
        ),
    };
    let confirmation = move || match plan.get() {
        None => view! { <div><button class="primary">"Review"</button></div> }.into_any(),
        Some(plan) => {
            let note = |label: &str, items: &[String]| {
                (!items.is_empty()).then(
                    || view! { <p class="warning">{format!("{label}: {}", names::some_of(items, 12))}</p> },
                )
            };
            let batches = names::some_of(plan.batches.iter().map(u32::to_string), 12);
            let pace = if plan.batches.len() > 1 {
                format!("in batches of {batches}, stopping at the first failure")
            } else {
                "all at once".into()
            };
            view! {
                <p>{format!("It will run on {}, {pace}.", names::some_of(&plan.hosts, 12))}</p>
                {note("Offline now", &plan.offline)}
                {note("It will wait for approval, under", &plan.approval_rules)}
                <div><button type="button" class="primary" on:click=run>{format!("Run on {}", names::count(plan.total, "host"))}</button></div>
            }
            .into_any()
        }
    };
    view! {
        <h1>"Run a command"</h1>
        <form class="panel padded" on:submit=review>
            <div>
                <TextField label="Target" value=target placeholder="web-*" />
                <p class="quiet" role="status">{matching}</p>
            </div>
            <label>"Command" <textarea class="mono" rows="4" required spellcheck="false" placeholder="uname -a" bind:value=command></textarea></label>
            <div class="fields">
                <TextField label="Run as" value=run_as placeholder="the agent's user" />
                <TextField label="Batches" value=batch placeholder="all at once, or 1,10%,50%" />
                <TextField label="Reason" value=reason placeholder="for the audit log" />
            </div>
            <Problem error />
            {confirmation}
        </form>
    }
}
