//! Prometheus metrics.

use drover_model::jobs::{ExecutionState, JobState};
use drover_model::system::EventKind;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::events::Notice;

pub struct Metrics {
    registry: Registry,
    pub ready: IntGauge,
    pub leader: IntGauge,
    pub agents: IntGauge,
    pub hosts: IntGaugeVec,
    pub open_jobs: IntGauge,
    pub jobs_ended: IntCounterVec,
    pub executions_ended: IntCounterVec,
    pub commit_seconds: Histogram,
    pub request_seconds: HistogramVec,
    pub audit_seq: IntGauge,
    pub webhook_attempts: IntCounterVec,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> C {
            let metric = metric.expect("the name is valid");
            registry.register(Box::new(metric.clone())).expect("the name is unique");
            metric
        }
        let registry = Registry::new();
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let counter = |name, help, label| add(&registry, IntCounterVec::new(Opts::new(name, help), &[label]));
        let seconds = |name, help| {
            HistogramOpts::new(name, help).buckets(vec![0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0])
        };
        let requests = seconds("drover_request_seconds", "Time to answer an API call, any wait included");
        Self {
            ready: gauge("drover_ready", "Whether the scheduler can take work"),
            leader: gauge("drover_leader", "Whether the scheduler leads"),
            agents: gauge("drover_agents", "Agents that have their link to this scheduler"),
            hosts: add(&registry, IntGaugeVec::new(Opts::new("drover_hosts", "Enrolled hosts"), &["state"])),
            open_jobs: gauge("drover_open_jobs", "Jobs that have not ended"),
            jobs_ended: counter("drover_jobs_ended_total", "Jobs that have ended", "state"),
            executions_ended: counter("drover_executions_ended_total", "Executions that have ended", "state"),
            commit_seconds: add(
                &registry,
                Histogram::with_opts(seconds("drover_commit_seconds", "Time of one commit of the engine")),
            ),
            request_seconds: add(&registry, HistogramVec::new(requests, &["operation", "outcome"])),
            audit_seq: gauge("drover_audit_seq", "The last entry in the audit chain"),
            webhook_attempts: counter(
                "drover_webhook_attempts_total",
                "Attempts to deliver a webhook",
                "outcome",
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn count_endings(&self, notices: &[Notice]) {
        for Notice { event, .. } in notices {
            let state = event.state.as_deref().unwrap_or_default();
            match event.kind {
                EventKind::Job if state.parse().is_ok_and(JobState::is_final) => {
                    self.jobs_ended.with_label_values(&[state]).inc()
                }
                EventKind::Execution if state.parse().is_ok_and(ExecutionState::is_final) => {
                    self.executions_ended.with_label_values(&[state]).inc();
                }
                _ => {}
            }
        }
    }

    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("the metrics are well formed")
    }
}
