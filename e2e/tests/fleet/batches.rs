//! Jobs on several hosts: batches, failure limits, pausing and retrying.

use drover_e2e::*;
use serde_json::json;

use crate::*;

#[test]
fn a_failure_stops_the_batches_and_a_retry_takes_the_rest() {
    let fleet = Fleet::of(5);
    let command = fleet.here("echo $DROVER_HOST >> @/ran; [ $DROVER_HOST != h2 ] || [ -e @/mended ]");
    let preview = fleet.api.post("/job-preview", Api::shell("*", &command, json!({"batch": "1,40%"}))).ok();
    assert_eq!(
        (&preview["hosts"], &preview["batches"]),
        (&json!(["h1", "h2", "h3", "h4", "h5"]), &json!([1, 2, 2]))
    );

    let job = fleet.api.start("*", &command, json!({"batch": "1"}));
    assert_eq!(fleet.api.wait(&job)["state"], "failed");
    assert_eq!(fleet.api.states(&job), "succeeded failed skipped skipped skipped");

    open(&fleet, "mended");
    let retry = fleet.api.post(&format!("/jobs/{job}/retry?wait=60"), NONE).ok();
    assert_eq!((&retry["counts"], &retry["retry_of"]), (&json!({"succeeded": 4}), &json!(job)));
    assert_eq!(fleet.lines("ran").join(" "), "h1 h2 h2 h3 h4 h5");
    fleet.api.post(&format!("/jobs/{}/retry", id(&retry)), NONE).refused(409, "nothing to retry");

    let tolerant = fleet.api.start("*", "false", json!({"batch": "1", "max_failures": "40%"}));
    fleet.api.wait(&tolerant);
    assert_eq!(fleet.api.states(&tolerant), "failed failed failed skipped skipped");
}

#[test]
fn a_paused_job_stays_paused_through_a_restart() {
    let mut fleet = Fleet::of(3);
    let job = fleet.api.start("*", &fleet.here(&gate("go")), json!({"batch": "1"}));
    fleet.await_states(&job, "running pending pending");
    assert_eq!(fleet.api.post(&format!("/jobs/{job}/pause"), NONE).ok()["state"], "paused");
    open(&fleet, "go");
    fleet.await_states(&job, "succeeded pending pending");
    fleet.restart();
    fleet.await_online("h2", true);
    assert_eq!(
        fleet.api.get(&format!("/jobs/{job}?wait=1")).json()["counts"],
        json!({"pending": 2, "succeeded": 1})
    );
    assert_eq!(
        fleet.api.post(&format!("/jobs/{job}/resume?wait=60"), NONE).ok()["counts"],
        json!({"succeeded": 3})
    );
}

#[test]
fn the_next_batch_waits_its_time() {
    let fleet = Fleet::of(2);
    let slow = fleet.api.start("*", "true", json!({"batch": "1", "batch_wait_s": 3600}));
    let brisk = fleet.api.start("*", "true", json!({"batch": "1", "batch_wait_s": 1}));
    assert_eq!(fleet.api.wait(&brisk)["state"], "succeeded");
    assert_eq!(fleet.api.states(&slow), "succeeded pending");
    fleet.api.post(&format!("/jobs/{slow}/cancel"), NONE).ok();
    assert_eq!(fleet.api.states(&slow), "succeeded cancelled");
}

#[test]
fn a_lost_host_pauses_the_batches_and_is_retried_only_on_request() {
    let mut fleet = Fleet::of(2);
    let job = fleet.api.start("*", &fleet.here(&gate("go")), json!({"batch": "1"}));
    fleet.await_states(&job, "running pending");
    fleet.agents[0].kill_with_keeper();
    fleet.agents[0].restart();
    fleet.await_states(&job, "lost pending");
    assert_eq!(fleet.api.job(&job)["state"], "paused");

    open(&fleet, "go");
    assert_eq!(
        fleet.api.post(&format!("/jobs/{job}/resume?wait=60"), NONE).ok()["counts"],
        json!({"succeeded": 1, "lost": 1})
    );
    fleet.api.post(&format!("/jobs/{job}/retry"), NONE).refused(409, "include_lost");
    assert_eq!(
        fleet.api.post(&format!("/jobs/{job}/retry?wait=60"), json!({"include_lost": true})).ok()["counts"],
        json!({"succeeded": 1})
    );
}
