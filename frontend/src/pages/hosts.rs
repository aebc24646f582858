//! The live list of hosts.

use drover_model::hosts::{Host, ListHosts};
use leptos::prelude::*;
use leptos_router::hooks::{use_navigate, use_query_map};

use crate::api;
use crate::live::Live;
use crate::ui::{self, Ago, Empty, Status};

#[component]
pub fn HostsPage() -> impl IntoView {
    let (live, query, navigate) = (expect_context::<Live>(), use_query_map(), use_navigate());
    let target = Memo::new(move |_| query.get().get("target").filter(|target| !target.trim().is_empty()));
    let hosts = LocalResource::new(move || {
        live.hosts.track();
        api::call(ListHosts {
            target: target.get(),
            mismatched: None,
            cursor: query.get().get("cursor"),
            limit: Some(200),
        })
    });
    let list = move || {
        match hosts.get() {
        None => ui::loading(),
        Some(Err(error)) => ui::failure(error),
        Some(Ok(page)) if page.items.is_empty() && target.get().is_some() => {
            view! { <Empty title="No host matches"><a href="/hosts">"Show all hosts"</a></Empty> }.into_any()
        }
        Some(Ok(page)) if page.items.is_empty() => view! {
            <Empty title="No hosts yet">
                <p>"Print a token with " <code>"drover join-token"</code> ", then run this on the host:"</p>
                <code>"drover-agent --join TOKEN"</code>
            </Empty>
        }
        .into_any(),
        Some(Ok(page)) => view! {
            <div class="panel">
                <table>
                    <thead><tr><th>"Name"</th><th>"State"</th><th>"Labels"</th><th>"Address"</th><th>"System"</th><th>"Agent"</th></tr></thead>
                    <tbody>{page.items.into_iter().map(row).collect_view()}</tbody>
                </table>
            </div>
            {ui::more(page.next.map(|cursor| format!("{}&cursor={cursor}", ui::link("/hosts", "target", &target.get().unwrap_or_default()))))}
        }
        .into_any(),
    }
    };
    view! {
        <div class="row">
            <h1 class="grow">"Hosts"</h1>
            <a class="button primary" href=move || ui::link("/run", "target", &target.get().unwrap_or("*".into()))>"Run a command"</a>
        </div>
        <input
            class="mono"
            type="search"
            aria-label="Filter by target"
            placeholder="Filter by target, such as web-* and env=prod"
            prop:value=move || query.get().get("target").unwrap_or_default()
            on:input:target=move |event| navigate(&ui::link("/hosts", "target", &event.target().value()), ui::replacing())
        />
        {list}
    }
}

fn row(host: Host) -> impl IntoView {
    let fact = |name: &str| host.facts.get(name).cloned().unwrap_or_default();
    let state = if host.revoked {
        "revoked"
    } else if host.online {
        "online"
    } else {
        "offline"
    };
    let label = |(key, value)| {
        let label = format!("{key}={value}");
        view! { <a class="tag" href=ui::link("/hosts", "target", &label)>{label.clone()}</a> }
    };
    let system = [fact("distribution"), fact("distribution_version"), fact("arch")].join(" ");
    let address = fact("addresses").split(' ').next().map(String::from);
    view! {
        <tr>
            <td><a href=ui::link("/jobs", "host", &host.name)>{host.name.clone()}</a></td>
            <td>
                <Status state />
                {(!host.online).then(|| view! { <span class="quiet">" last seen " <Ago at=host.last_seen_at /></span> })}
                {host.conflict.map(|conflict| view! { <p class="warning">{format!("Refused {}: {}", conflict.address, conflict.reason)}</p> })}
            </td>
            <td>{host.labels.into_iter().map(label).collect_view()}</td>
            <td class="mono">{address}</td>
            <td>{system}</td>
            <td class="quiet">{host.version}</td>
        </tr>
    }
}
