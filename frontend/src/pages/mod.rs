//! The pages, and which address shows which.

mod access;
mod approvals;
mod audit;
mod cluster;
mod crons;
mod home;
mod hosts;
mod jobs;
mod modules;
mod prelude;
mod queues;
mod releases;
mod secrets;
pub mod sign_in;
mod webhooks;

use drover_model::Error;

use crate::address;
use crate::ui::{View, screens};

type Links = &'static [(&'static str, &'static str)];

pub const SECTIONS: [(&str, Links); 4] = [
    ("", &[("Home", "/"), ("Hosts", "/hosts")]),
    (
        "Work",
        &[
            ("Run", "/run"),
            ("Jobs", "/jobs"),
            ("Queues", "/queues"),
            ("Crons", "/crons"),
            ("Approvals", "/approvals"),
        ],
    ),
    (
        "Set up",
        &[
            ("Modules", "/modules"),
            ("Secrets", "/secrets"),
            ("Webhooks", "/webhooks"),
            ("Releases", "/releases"),
        ],
    ),
    ("Govern", &[("Access", "/access"), ("Audit", "/audit"), ("Cluster", "/cluster")]),
];

/// The pages that have no place in the navigation.
pub const SHORTCUTS: Links = &[
    ("New queue", "/queues/new"),
    ("Saved queues", "/queues?tab=saved"),
    ("New cron", "/crons/new"),
    ("Coming 24 hours", "/crons?tab=coming-24-hours"),
    ("Import crontabs", "/crons?tab=import"),
    ("Join tokens", "/hosts?tab=join-tokens"),
    ("Host settings", "/hosts?tab=settings"),
    ("Users", "/access"),
    ("Groups", "/access?tab=groups"),
    ("Roles", "/access?tab=roles"),
    ("Grants", "/access?tab=grants"),
    ("Tokens", "/access?tab=tokens"),
    ("Approval rules", "/access?tab=approval-rules"),
    ("Your account", "/account"),
];

pub fn at(path: &str) -> View {
    let decode = |segment: &str| js_sys::decode_uri_component(segment).map_or(segment.into(), String::from);
    let segments: Vec<String> = path.split('/').filter(|segment| !segment.is_empty()).map(decode).collect();
    match segments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => home::page(),
        ["sign-in"] => {
            leptos::prelude::Effect::new(|| address::replace("/"));
            screens::loading()
        }
        ["hosts"] => hosts::page(),
        ["hosts", name] => hosts::one::page(name.into()),
        ["run"] => jobs::run::page(),
        ["jobs"] => jobs::page(),
        ["jobs", id] => jobs::one::page(id.into()),
        ["queues"] => queues::page(),
        ["queues", "new"] => queues::editor::page(None),
        ["queues", "saved", name] => queues::editor::page(Some(name.into())),
        ["queues", id] => queues::one::page(id.into()),
        ["crons"] => crons::page(),
        ["crons", "new"] => crons::editor::page(None),
        ["crons", id] => crons::one::page(id.into()),
        ["crons", id, "edit"] => crons::editor::page(Some(id.into())),
        ["approvals"] => approvals::page(),
        ["modules"] => modules::page(),
        ["modules", name] => modules::one::page(name.into()),
        ["releases"] => releases::page(),
        ["secrets"] => secrets::page(),
        ["webhooks"] => webhooks::page(),
        ["webhooks", id] => webhooks::deliveries(id.into()),
        ["access"] => access::page(),
        ["access", "users", name] => access::rights::of_user(name.into()),
        ["account"] => access::rights::own(),
        ["audit"] => audit::page(),
        ["audit", seq] => audit::entry::page(seq.parse().unwrap_or_default()),
        ["cluster"] => cluster::page(),
        _ => screens::failure(Error::not_found("there is no such page")),
    }
}
