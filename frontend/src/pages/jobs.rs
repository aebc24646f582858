//! The live list of jobs.

use drover_model::jobs::{Job, ListJobs};
use drover_model::names::shorten;
use leptos::prelude::*;
use leptos_router::hooks::use_query_map;

use crate::api;
use crate::live::Live;
use crate::ui::{self, Ago, Empty, Status};

#[component]
pub fn JobsPage() -> impl IntoView {
    let (live, query) = (expect_context::<Live>(), use_query_map());
    let host = move || query.get().get("host").filter(|host| !host.is_empty());
    let jobs = LocalResource::new(move || {
        live.jobs.track();
        api::call(ListJobs {
            host: host(),
            cursor: query.get().get("cursor"),
            limit: Some(50),
            ..ListJobs::default()
        })
    });
    let list = move || {
        match jobs.get() {
        None => ui::loading(),
        Some(Err(error)) => ui::failure(error),
        Some(Ok(page)) if page.items.is_empty() => view! { <Empty title="No jobs yet"><a href="/run">"Run a command"</a></Empty> }.into_any(),
        Some(Ok(page)) => view! {
            <div class="panel">
                <table>
                    <thead><tr><th>"State"</th><th>"Command"</th><th>"Target"</th><th>"Hosts"</th><th>"Owner"</th><th>"Started"</th></tr></thead>
                    <tbody>{page.items.into_iter().map(row).collect_view()}</tbody>
                </table>
            </div>
            {ui::more(page.next.map(|cursor| format!("{}&cursor={cursor}", ui::link("/jobs", "host", &host().unwrap_or_default()))))}
        }
        .into_any(),
    }
    };
    view! { <h1>{move || host().map_or("Jobs".into(), |host| format!("Jobs on {host}"))}</h1> {list} }
}

fn row(job: Job) -> impl IntoView {
    let what = shorten(if job.summary.is_empty() { &job.module } else { &job.summary }, 60);
    view! {
        <tr>
            <td><Status state=job.state.as_str() /></td>
            <td><a class="mono" href=format!("/jobs/{}", job.id)>{what}</a></td>
            <td class="mono">{job.target.map(|target| shorten(&target, 30))}</td>
            <td>{ui::counts(&job.counts)}</td>
            <td>{job.owner}</td>
            <td class="quiet"><Ago at=job.created_at /></td>
        </tr>
    }
}
