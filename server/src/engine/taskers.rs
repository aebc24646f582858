//! A cron that fires a Tasker. Its run begins with the Tasker, and goes on as the queue that this returns.

use drover_model::crons::{CronRun, RunState};
use drover_model::{Error, Result, queue_file};
use drover_runner::Part;
use drover_store::crons::{FiredBy, Firing};

use super::Message;
use super::crons::run_of;
use super::state::Turn;
use crate::app::App;
use crate::service::definitions::refuse_waits;

/// Among the cron's open runs, while the Tasker itself runs.
const NO_WORK_YET: &str = "";

pub async fn run(app: App, module: String, firing: Firing) {
    let directory = app.directory();
    let active = directory.stock.modules.get(&module).and_then(|module| module.active());
    let answer = match active.filter(|version| version.manifest.tasker.is_some()) {
        Some(version) => app
            .workshop
            .call(&app, version, Part::Tasker)
            .await
            .unwrap_or_else(|error| Err(format!("{error:#}"))),
        None => Err("the module's active version has none".into()),
    };
    app.engine.send(Message::Tasked(firing, answer)).await;
}

impl Turn<'_> {
    pub fn start_tasker(&mut self, module: &str, firing: Firing) {
        self.crons.by_id.get_mut(&firing.cron_id).expect("it is known").own.tasking =
            Some(firing.scheduled_at);
        self.record_run(&firing, run_of(&firing, RunState::Running));
        self.changes.taskers.push((module.into(), firing));
    }

    pub fn take_tasked(&mut self, firing: Firing, answer: Result<String, String>) {
        let ended = |state, note: &str| CronRun { note: Some(note.into()), ..run_of(&firing, state) };
        let Some(cron) = self.crons.by_id.get_mut(&firing.cron_id) else {
            return self.record_run(&firing, ended(RunState::Cancelled, "the Tasker was turned off"));
        };
        if cron.own.tasking.take_if(|slot| *slot == firing.scheduled_at).is_none() {
            return;
        }
        cron.open.remove(NO_WORK_YET);
        let cron = cron.record.clone();
        let started = match answer {
            Ok(_) if !cron.is_active() => {
                return self.record_run(&firing, ended(RunState::Cancelled, "the cron was paused"));
            }
            Ok(text) if text.trim().is_empty() => {
                return self
                    .record_run(&firing, ended(RunState::Succeeded, "the Tasker found nothing to do"));
            }
            Ok(text) => queue_file::parse(&text).and_then(|spec| {
                refuse_waits(&spec).and_then(|()| self.start_queue(&cron, spec, firing.clone()))
            }),
            Err(why) => Err(Error::invalid(format!("the Tasker failed: {why}"))),
        };
        if let Err(error) = started {
            self.refuse_run(&cron, &firing, error);
        }
    }

    /// After a start: whatever a Tasker was about to return has been lost.
    pub fn give_up_taskers(&mut self) {
        let tasking = self.crons.by_id.values().filter_map(|cron| {
            Some(Firing {
                cron_id: cron.record.id.clone(),
                version: cron.record.version,
                scheduled_at: cron.own.tasking?,
                by: FiredBy::Scheduler,
            })
        });
        for firing in tasking.collect::<Vec<_>>() {
            self.take_tasked(firing, Err("the scheduler stopped while it ran".into()));
        }
    }
}
