//! What the log says of a job or a queue when it starts.

use drover_model::queues::QueueSpec;
use drover_store::executions::ExecutionRow;
use drover_store::jobs::JobRow;
use drover_store::queues::QueueRow;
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
