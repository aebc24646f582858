//! What the log says of a job or a queue when it starts, and of an execution when it ends.

use drover_model::queues::QueueSpec;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use drover_store::queues::QueueRow;
use serde::Serialize;
use serde_json::json;

use super::Entry;
use crate::fleet::Hosts;
use crate::plan::host_names;

fn without_nulls(mut details: serde_json::Value) -> serde_json::Value {
    details.as_object_mut().expect("an object").retain(|name, value| !value.is_null() && name != "reason");
    details
}

/// Puts all that the job will do into the entry.
pub fn describe_job(entry: Entry, job: &JobRow, executions: &[ExecutionRow]) -> Entry {
    let (record, mut details) = (&job.record, json!(job.record.spec));
    details["params"] = json!(job.params);
    details["hosts"] = executions.iter().map(|execution| execution.host.as_str()).collect();
    (details["approval"], details["retry_of_id"]) = (json!(job.status.approval), json!(record.retry_of));
    details["owner"] = json!(record.owner.name);
    // In `secrets`, a name under a variable such as PASSWORD is taken for a value and removed.
    for (field, names) in
        [("module_versions", &record.module_versions), ("secret_names", &record.spec.secret_names())]
    {
        details[field] = json!(Some(names).filter(|names| !names.is_empty()));
    }
    if let Some(link) = &record.step {
        (details["queue_id"], details["step"]) = (json!(link.queue_id), json!(link.step));
    }
    if let Some(firing) = &record.firing {
        (details["cron_id"], details["scheduled_at"]) = (json!(firing.cron_id), json!(firing.scheduled_at));
    }
    let entry = entry.job(&record.id).details(without_nulls(details));
    if let [only] = executions { entry.host(&only.host) } else { entry }
}

/// Puts all that the queue will do into the entry.
pub fn describe_queue(entry: Entry, hosts: &Hosts, QueueRow { record, status, spec }: &QueueRow) -> Entry {
    let (definition, version) = record.definition.clone().unzip();
    let spec: &QueueSpec = spec;
    entry.details(without_nulls(json!({
        "queue_id": record.id, "name": record.name, "definition": definition, "version": version, "spec": spec,
        "values": record.values, "hosts": host_names(hosts, &status.clearance), "owner": status.owner.name,
        "approval": status.clearance.approval, "cron_id": record.firing.as_ref().map(|firing| &firing.cron_id),
    })))
}

/// The fields are in alphabetical order, as in canonical JSON.
#[derive(Serialize)]
pub(super) struct Ended {
    approver: Option<String>,
    duration_ms: Option<u64>,
    error: Option<String>,
    exit_code: Option<i32>,
    host_id: String,
    module: String,
    module_version: Option<String>,
    stderr_bytes: u64,
    stderr_sha256: String,
    stdout_bytes: u64,
    stdout_sha256: String,
    summary: String,
    user: Option<String>,
}

impl Ended {
    /// What a person or a host has written.
    pub(super) fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.summary].into_iter().chain(&mut self.error).chain(&mut self.user)
    }
}

/// It tells the whole story, since it outlives the job.
pub fn describe_end(
    job: &JobRow,
    execution: &ExecutionRow,
    [stdout_sha256, stderr_sha256]: [String; 2],
) -> Entry {
    let ExecutionRow { host, host_id, state, status, .. } = execution;
    Entry::for_work("execution.end", job).host(host).outcome(state.as_str()).ended(Ended {
        approver: job.status.approval.as_ref().and_then(|approval| approval.approver.clone()),
        duration_ms: status.duration_ms,
        error: status.error.clone(),
        exit_code: status.exit_code,
        host_id: host_id.clone(),
        module: job.record.spec.module.clone(),
        module_version: status.module_version.clone(),
        stderr_bytes: status.streams[1].total,
        stderr_sha256,
        stdout_bytes: status.streams[0].total,
        stdout_sha256,
        summary: job.record.summary.clone(),
        user: status.user.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_an_execution_is_written_with_its_keys_in_order() {
        let entry = describe_end(&JobRow::default(), &ExecutionRow::default(), Default::default());
        assert_eq!(serde_json::to_string(&entry).unwrap(), json!(entry).to_string());
    }
}
