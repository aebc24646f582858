//! A result's way through its module's Processor. The host keeps the result until it is committed with the
//! Processor's records, so after a crash in between it is simply sent, and processed, again.

use drover_link::{Call, Link};
use drover_model::Timestamp;
use drover_model::modules::{Judgement, ModuleVersion, Record};
use drover_runner::Part;
use drover_schema::methods::Process;
use drover_schema::{Ending, Instruct, Reinstruct, StoredResult, Verdict};
use drover_store::records::{RecordRow, id_prefix};
use futures_util::future::OptionFuture;
use serde_json::Value;

use super::Report;
use super::state::{Key, Turn};
use crate::app::App;
use crate::new_id;

pub struct Processing {
    host_id: String,
    result: Box<Reinstruct>,
    call: Option<Call>,
    version: ModuleVersion,
    /// The result as the Processor sees it.
    shown: Reinstruct,
}

impl Processing {
    /// On the scheduler that has the host's link or, if that cannot, here.
    pub async fn run(self, app: App) {
        let Self { host_id, result, call, version, shown } = self;
        let elsewhere =
            app.fleet.link(&host_id).filter(Link::is_carried).map(|link| link.call::<Process>(&shown));
        let answer = match OptionFuture::from(elsewhere).await {
            Some(Ok(Verdict { text, has_failed })) => Ok(if has_failed { Err(text) } else { Ok(text) }),
            _ => app.workshop.call(&app, &version, Part::Processor(&shown)).await,
        };
        let judgement = match answer {
            Ok(answer) => Judgement::of(answer),
            Err(error) => {
                tracing::info!("cannot yet run the Processor of {}: {error:#}", version.manifest.name);
                return call.into_iter().for_each(|call| call.fail("the result cannot be processed yet"));
            }
        };
        app.engine.report(&host_id, Report::Judged(result, call, judgement)).await;
    }
}

impl Turn<'_> {
    pub fn receive_result(&mut self, host_id: &str, result: Box<Reinstruct>, call: Option<Call>) {
        let mut judgement = Judgement::default();
        if let Some((key, version, shown)) = self.for_processor(host_id, &result) {
            if result.stdout.as_ref().is_none_or(|out| out.total as usize <= out.head.len() + out.tail.len())
            {
                self.work.processing.insert(key, self.now_ms);
                return self.changes.processing.push(Processing {
                    host_id: host_id.into(),
                    result,
                    call,
                    version,
                    shown,
                });
            }
            judgement.failure = Some(
                "the result is over this host's output limit, so its Processor cannot see it whole".into(),
            );
        }
        self.changes.results_to_confirm.extend(call);
        self.take_result(host_id, *result, None, judgement);
    }

    pub fn receive_stored(&mut self, host_id: &str, StoredResult { result, streams }: StoredResult) {
        let failure = self
            .for_processor(host_id, &result)
            .map(|_| "the host named another module, so no Processor saw its result".into());
        self.take_result(host_id, result, Some(streams), Judgement { failure, ..Judgement::default() });
    }

    fn for_processor(
        &mut self,
        host_id: &str,
        result: &Reinstruct,
    ) -> Option<(Key, ModuleVersion, Reinstruct)> {
        let key = self.sent_to(host_id, result.execution_id())?;
        let job = self.work.jobs.get_mut(&key.0).expect("open");
        let (execution, module) = (&mut job.executions[key.1 as usize], &job.row.record.spec.module);
        // Only the host knows which version it had when it fired a cron by itself.
        let reported = result.ins.as_ref().and_then(|instruct| instruct.module_version.as_ref());
        let version =
            self.directory.stock.version(module, execution.status.module_version.as_ref().or(reported))?;
        execution.status.module_version = Some(version.manifest.version.clone());
        if !version.manifest.has_processor() || result.ending != Some(Ending::EXITED) {
            return None;
        }
        let call = Instruct {
            instruct: Some(module.clone()),
            id: Some(execution.id()),
            job_id: Some(key.0.to_string()),
            param: version.manifest.fill(&job.row.params).ok(),
            module_version: execution.status.module_version.clone(),
            ..Instruct::default()
        };
        let stdout = result.stdout.clone().unwrap_or_default();
        let shown = Reinstruct {
            ip: Some(execution.host.clone()),
            memo: Some(crate::decode(&[stdout.head, stdout.tail].concat(), execution.status.code_page)),
            costtime: result.costtime,
            exit_code: result.exit_code,
            error: result.error.clone(),
            ins: Some(call),
            ..Reinstruct::default()
        };
        Some((key, version.clone(), shown))
    }

    pub fn keep_records(&mut self, key: &Key, at: Timestamp, records: Vec<Value>) {
        let job = &self.work.jobs[&key.0];
        let execution = &job.executions[key.1 as usize];
        self.changes.records.extend(records.into_iter().map(|data| RecordRow {
            module: job.row.record.spec.module.clone(),
            host_id: execution.host_id.clone(),
            record: Record {
                id: format!("{}-{}", id_prefix(at), new_id()),
                at,
                host: execution.host.clone(),
                job_id: key.0.to_string(),
                module_version: execution.status.module_version.clone().unwrap_or_default(),
                data,
            },
        }));
    }
}
