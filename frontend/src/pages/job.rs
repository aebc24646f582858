//! One job: its totals, and each host's output as it comes.

use std::cell::RefCell;
use std::collections::HashMap;

use drover_model::jobs::{
    CancelJob, Execution, ExecutionState, FollowOutput, Follower, GetJob, Job, ListExecutions, OutputChunk,
    Stream,
};
use drover_model::{Error, names};
use leptos::prelude::*;
use leptos::task::spawn_local;
use leptos_router::hooks::{use_params_map, use_query_map};

use crate::api;
use crate::live::Live;
use crate::ui::{self, Ago, Problem, Status};

/// On a larger job, output is shown for one chosen host at a time.
const MAX_HOSTS_WITH_OUTPUT: u32 = 50;
const MAX_ROWS: u32 = 1000;

/// Each stream has its own signal, so that one host's output repaints nothing else.
#[derive(Clone, Copy)]
struct Outputs(StoredValue<HashMap<(String, Stream), Bytes>>);

type Bytes = ArcRwSignal<Vec<u8>>;

impl Outputs {
    fn of(self, host: &str, stream: Stream) -> ArcRwSignal<Vec<u8>> {
        self.0
            .try_update_value(|streams| streams.entry((host.into(), stream)).or_default().clone())
            .unwrap_or_default()
    }

    fn follow(id: String, host: Option<String>) -> Self {
        let (outputs, follower) = (Self(StoredValue::default()), RefCell::new(Follower::default()));
        api::listen(&FollowOutput { id, host }, move |chunk: Option<OutputChunk>| {
            let Some(chunk) = chunk else { return true };
            outputs
                .of(&chunk.host, chunk.stream)
                .update(|bytes| bytes.extend(follower.borrow_mut().take(&chunk)));
            !chunk.ended
        });
        outputs
    }
}

#[component]
pub fn JobPage() -> impl IntoView {
    let (params, query) = (use_params_map(), use_query_map());
    move || {
        view! { <JobView id=params.get().get("id").unwrap_or_default() host=query.get().get("host") /> }
            .into_any()
    }
}

#[component]
fn JobView(id: String, host: Option<String>) -> impl IntoView {
    let (live, id, host) = (expect_context::<Live>(), StoredValue::new(id), StoredValue::new(host));
    let whole = LocalResource::new(move || api::call(GetJob { id: id.get_value(), ..GetJob::default() }));
    let current = LocalResource::new(move || {
        live.jobs.track();
        let job = api::call(GetJob { id: id.get_value(), brief: Some(true), wait: None });
        let executions = api::call(ListExecutions {
            id: id.get_value(),
            brief: Some(true),
            limit: Some(MAX_ROWS),
            ..ListExecutions::default()
        });
        async move { Ok::<_, Error>((job.await?, executions.await?.items)) }
    });
    // What was last known stays on the page while the scheduler is away.
    let known = Memo::new(move |before: Option<&Option<_>>| {
        current.get().and_then(Result::ok).or(before.cloned().flatten())
    });
    move || match whole.get() {
        None => ui::loading(),
        Some(Err(error)) => ui::failure(error),
        Some(Ok(first)) => {
            let (params, total) = (first.params.clone().unwrap_or_default(), first.total);
            let job = Memo::new(move |_| {
                known.with(|known| known.as_ref().map_or(first.clone(), |(job, _)| job.clone()))
            });
            let shows_output = host.get_value().is_some() || total <= MAX_HOSTS_WITH_OUTPUT;
            let outputs = shows_output.then(|| Outputs::follow(id.get_value(), host.get_value()));
            let executions = move || {
                let mut executions = known.get().map(|(_, executions)| executions).unwrap_or_default();
                executions.retain(|execution| {
                    host.with_value(|host| host.as_ref().is_none_or(|host| *host == execution.host))
                });
                executions.sort_by_key(|execution| {
                    !execution.state.is_final() || execution.state == ExecutionState::Succeeded
                });
                executions
            };
            view! {
                <Heading job />
                {params.into_iter().map(|(name, value)| view! { <div class="panel padded"><pre class="command"><span class="quiet">{name}": "</span>{value}</pre></div> }).collect_view()}
                {host.get_value().map(|_| view! { <p><a href=format!("/jobs/{}", id.get_value())>"All hosts"</a></p> })}
                <For each=executions key=|execution| (execution.id.clone(), execution.state) children=move |execution| result(execution, outputs) />
                {(total > MAX_ROWS).then(|| view! { <p class="quiet">{format!("These are the first {MAX_ROWS} hosts; `drover job show` lists all.")}</p> })}
            }
            .into_any()
        }
    }
}

#[component]
fn Heading(job: Memo<Job>) -> impl IntoView {
    let error = RwSignal::new(None);
    let cancel = move |_| {
        let Job { id, counts, total, .. } = job.get_untracked();
        let question = format!(
            "Cancel this job on {}? Commands that are running will be ended.",
            names::count(total - counts.ended(), "host")
        );
        if window().confirm_with_message(&question) == Ok(true) {
            spawn_local(
                async move { _ = error.try_set(api::call(CancelJob { id, wait: None }).await.err()) },
            );
        }
    };
    let has_ended = move || job.with(|job| job.state.is_final());
    view! {
        <div class="row">
            <h1>"Job"</h1>
            <span class="grow" role="status" aria-label="State of the job">{move || view! { <Status state=job.with(|job| job.state.as_str()) /> }.into_any()}</span>
            <button on:click=cancel disabled=has_ended title=move || has_ended().then_some("The job has ended")>"Cancel"</button>
        </div>
        <Problem error />
        {move || {
            let Job { owner, created_at, total, target, reason, note, counts, run_as, .. } = job.get();
            view! {
                <p class="quiet">
                    {owner} " started it " <Ago at=created_at /> " on " {names::count(total, "host")}
                    {target.map(|target| view! { " matching " <code>{names::shorten(&target, 80)}</code> })}
                    {run_as.map(|user| format!(", as {user}"))} {reason.map(|reason| format!(": {reason}"))}
                </p>
                {note.map(|note| view! { <p class="warning">{note}</p> })}
                {ui::counts(&counts)}
            }
            .into_any()
        }}
    }
}

fn result(execution: Execution, outputs: Option<Outputs>) -> impl IntoView {
    let Execution { job_id, host, state, exit_code, error, duration_ms, .. } = execution;
    let log = |stream: Stream| {
        let bytes = outputs?.of(&host, stream);
        let (text, label) = (
            Memo::new(move |_| bytes.with(|bytes| String::from_utf8_lossy(bytes).into_owned())),
            format!("{stream} of {host}"),
        );
        Some(view! {
            <div class=format!("log {stream}") role="log" tabindex="0" aria-label=label style:display=move || text.with(String::is_empty).then_some("none")>
                <pre>{move || text.get()}</pre>
            </div>
        })
    };
    let logs = (log(Stream::Stdout), log(Stream::Stderr));
    view! {
        <section class="panel result">
            <header class="row">
                <h2><a href=ui::link(&format!("/jobs/{job_id}"), "host", &host)>{host.clone()}</a></h2>
                <Status state=state.as_str() />
                <span class="grow quiet">{exit_code.filter(|code| *code != 0).map(|code| format!("exit {code} "))} {error}</span>
                <span class="quiet">{duration_ms.map(|ms| if ms < 1000 { format!("{ms} ms") } else { format!("{:.1} s", ms as f64 / 1000.0) })}</span>
            </header>
            {logs}
        </section>
    }
}
