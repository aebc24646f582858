//! Many hosts or jobs in one call, for the fields of GraphQL that lead from one thing to another.

use drover_model::hosts::Host;
use drover_model::jobs::Job;
use drover_model::{Method, Operation, Result, Route};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job_views;
use crate::app::App;
use crate::caller::Caller;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HostsById(pub Vec<String>);

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JobsById(pub Vec<String>);

impl Operation for HostsById {
    type Output = Vec<Host>;
    const ROUTE: Route = Route { name: "hostsById", method: Method::Get, path: "", action: "host.read" };
}

impl Operation for JobsById {
    type Output = Vec<Job>;
    const ROUTE: Route = Route { name: "jobsById", method: Method::Get, path: "", action: "job.read" };
}

/// Leaves out those that the caller cannot see, as does `jobs`.
pub async fn hosts(app: App, caller: Caller, HostsById(ids): HostsById) -> Result<Vec<Host>> {
    let fleet = app.fleet.read();
    let hosts = ids.iter().filter_map(|id| fleet.by_id.get(id));
    Ok(hosts
        .filter(|host| host.record.removed_at.is_none() && caller.rights.sees(host.candidate()))
        .map(|host| host.view())
        .collect())
}

pub async fn jobs(app: App, caller: Caller, JobsById(ids): JobsById) -> Result<Vec<Job>> {
    job_views::several(&app, &caller, &ids).await
}
