//! The keeper's loop: admit work, run it within the cap, and hand each result over until it is committed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use drover_link::{Call, Calls, Link, LinkError, Options};
use drover_model::host_config::DEFAULT_OUTPUT_LIMIT_BYTES;
use drover_model::timetable::CORRECTION_MS;
use drover_runner::{Account, Mask};
use drover_schema::methods::{
    AssignCrons, Attach, Configure, DataTransport, InvokeAsync, InvokeSync, Method, ReadOutput,
    ReportProgress,
};
use drover_schema::{
    Attachment, Configuration, Ending, Holdings, Instruct, OutputRequest, OutputSlice, Progress, Reinstruct,
    Slot,
};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::crons::Crons;
use super::execution::{self, Surroundings, not_run};
use super::journal::Journal;
use super::kept;
use super::live_output::LiveOutput;
use super::os::Listener;
use super::transfer::Uplink;
use crate::facts::clock_ms;

const SETTINGS_FILE: &str = "settings";
const MAX_WAITING: usize = 10_000;
const MAX_DELIVERIES: usize = 16;
const REDELIVERY_PAUSE: Duration = Duration::from_secs(1);
/// A quick command is over, and its result committed, before either progress or a sync is due.
const CHORES_DELAY: Duration = Duration::from_millis(40);
/// The wall clock may step while the keeper sleeps.
const LONGEST_CRON_SLEEP_MS: i64 = 1000;
/// After a time with no agent, crons wait this long for word that they have been changed or withdrawn.
const NEWS_TIME: Duration = Duration::from_secs(3);
/// A keeper of another version than its agent leaves once it has been idle for this long.
const HANDOVER_PAUSE: Duration = Duration::from_millis(200);
const LINGER: Duration = Duration::from_secs(1);

struct Running {
    began: Instant,
    output: LiveOutput,
    reported_bytes: Option<i64>,
    slot: Option<Slot>,
    /// Dropping it cancels the command.
    cancel: Option<oneshot::Sender<()>>,
}

pub struct Keeper {
    journal: Journal,
    host: Surroundings,
    crons: Crons,
    prefetches: JoinSet<()>,
    crons_wait_until: Instant,
    /// Not yet journalled: if the keeper dies, the scheduler sends these again.
    waiting: VecDeque<Instruct>,
    running: HashMap<String, Running>,
    endings: JoinSet<Reinstruct>,
    synchronous_calls: HashMap<String, Call>,
    agent: Option<Link>,
    undelivered: VecDeque<String>,
    deliveries: JoinSet<(String, Result<String, LinkError>)>,
    chores_due: Option<Instant>,
}

impl Keeper {
    pub fn new(mut journal: Journal, place: String, boot_id: String) -> Self {
        let (crons, attachment) = Crons::load(&mut journal, place, boot_id);
        let kept = kept::load(SETTINGS_FILE).inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten();
        let configuration = kept.unwrap_or(Configuration {
            output_limit_bytes: DEFAULT_OUTPUT_LIMIT_BYTES.into(),
            ..Configuration::default()
        });
        drover_startup::set_log_level(configuration.log_level.as_deref());
        Self {
            journal,
            host: Surroundings {
                attachment: attachment.into(),
                configuration: configuration.into(),
                own_account: Account::current(),
                output_grew: Arc::default(),
                uplink: Uplink::new(),
                cache: Arc::default(),
                pools: Default::default(),
                updates: Default::default(),
            },
            prefetches: JoinSet::new(),
            crons,
            crons_wait_until: Instant::now(),
            waiting: VecDeque::new(),
            running: HashMap::new(),
            endings: JoinSet::new(),
            synchronous_calls: HashMap::new(),
            agent: None,
            undelivered: VecDeque::new(),
            deliveries: JoinSet::new(),
            chores_due: None,
        }
    }

    /// Returns when there is no agent and nothing to keep that is not on disk.
    pub async fn run(mut self, mut listener: Listener) -> anyhow::Result<()> {
        let mut connection: Option<(Link, Calls)> = None;
        self.see_orphans_out();
        self.fetch_for_crons();
        let (mut alone_since, output_grew) = (None, self.host.output_grew.clone());
        loop {
            let is_alone = connection.is_none();
            let may_leave = is_alone && self.running.is_empty() && !self.journal.has_unsaved();
            let cron_due_at = self.crons.due_at.filter(|_| !is_alone && self.room_for_crons() > 0);
            let cron_sleep_ms = cron_due_at.map(|at| {
                (at.0 - drover_startup::wall_ms())
                    .max(self.crons_wait_until.duration_since(Instant::now()).as_millis() as i64)
                    .min(LONGEST_CRON_SLEEP_MS)
            });
            tokio::select! {
                () = async { sleep(Duration::from_millis(cron_sleep_ms.unwrap_or_default() as u64)).await }, if cron_sleep_ms.is_some() => {}
                accepted = listener.accept(), if is_alone => {
                    connection = Some(Link::start(accepted?, Options::LOCAL));
                    if alone_since.is_none_or(|since: Instant| since.elapsed() > LINGER) {
                        self.crons_wait_until = Instant::now() + NEWS_TIME;
                    }
                }
                call = async { connection.as_mut().expect("not alone").1.next().await }, if !is_alone => match call {
                    Ok(call) => self.take(call, &connection.as_ref().expect("not alone").0),
                    Err(_) => {
                        (connection, self.agent) = (None, None);
                        self.host.uplink.link.send_replace(None);
                        alone_since = Some(Instant::now());
                        self.deliveries = JoinSet::new();
                    }
                },
                Some(result) = self.endings.join_next() => self.finish(result?),
                Some(delivery) = self.deliveries.join_next() => match delivery? {
                    (id, Ok(_)) => self.journal.release(&id),
                    (id, Err(_)) => self.undelivered.push_back(id),
                },
                () = output_grew.notified(), if self.chores_due.is_none() => self.plan_chores(),
                () = async { sleep_until(self.chores_due.expect("planned")).await }, if self.chores_due.is_some() => self.do_chores(),
                () = async { sleep(LINGER).await }, if may_leave => return Ok(self.journal.sync()?),
                () = async { sleep(HANDOVER_PAUSE).await }, if self.may_give_way() => {
                    tracing::info!("giving way to a keeper of the agent's own version");
                    return Ok(self.journal.sync()?);
                }
            }
            // A host whose agent has been stopped starts nothing by itself.
            if connection.is_some() {
                self.fire_crons();
            }
            self.start_waiting();
            self.deliver();
        }
    }

    fn may_give_way(&self) -> bool {
        let is_outdated =
            self.host.attachment.version.as_ref().is_some_and(|version| version != crate::VERSION);
        is_outdated && self.agent.is_some() && self.running.is_empty() && self.journal.held().len() == 0
    }

    /// What an earlier keeper started is lost. A cron's run stays open while it lives, so that no second copy starts.
    fn see_orphans_out(&mut self) {
        for instruct in self.journal.orphans() {
            let lost = not_run(&instruct, Ending::LOST, "the host or its keeper stopped while this ran");
            if instruct.slot.is_none() {
                self.journal.finish(lost);
                continue;
            }
            let (marker, timeout_ms) = (
                format!("DROVER_EXECUTION_ID={}", instruct.execution_id()),
                instruct.timeout_ms.unwrap_or_default(),
            );
            let (_, cancelled) = self.watch(&instruct);
            self.endings.spawn(async move {
                drover_runner::outlast(marker, Duration::from_millis(timeout_ms as u64), cancelled).await;
                lost
            });
        }
    }

    fn take(&mut self, mut call: Call, agent: &Link) {
        match call.method() {
            Attach::NAME => {
                let Ok(attachment) = call.argument::<Attach>() else { return };
                call.answer::<Attach>(self.attach(attachment, agent));
            }
            AssignCrons::NAME => {
                let Ok(set) = call.argument::<AssignCrons>() else { return };
                self.fire_crons();
                self.crons_wait_until = Instant::now();
                let assigned = self.crons.assign(set, &self.host.attachment, &mut self.journal);
                self.fetch_for_crons();
                call.answer::<AssignCrons>(assigned.map(|()| String::new()));
            }
            Configure::NAME => {
                let Ok(configuration) = call.argument::<Configure>() else { return };
                self.configure(configuration);
                call.reply::<Configure>(&String::new());
            }
            InvokeAsync::NAME => {
                let Ok(instructs) = call.argument::<InvokeAsync>() else { return };
                let mut ids: Vec<String> =
                    instructs.iter().map(|instruct| instruct.execution_id().to_owned()).collect();
                instructs.into_iter().for_each(|instruct| self.accept(instruct));
                self.start_waiting();
                ids.retain(|id| self.journal.knows(id));
                call.reply::<InvokeAsync>(&ids);
            }
            InvokeSync::NAME => match call.argument::<InvokeSync>() {
                Ok(instruct) if self.knows(instruct.execution_id()) => {
                    call.fail("this execution has been started before")
                }
                Ok(instruct) => {
                    self.synchronous_calls.insert(instruct.execution_id().into(), call);
                    self.accept(instruct);
                }
                Err(_) => {}
            },
            ReadOutput::NAME => {
                let Ok(request) = call.argument::<ReadOutput>() else { return };
                call.answer::<ReadOutput>(
                    self.read_output(&request).ok_or("this host does not hold that execution"),
                );
            }
            _ => call.refuse_unknown(),
        }
    }

    fn attach(&mut self, attachment: Attachment, agent: &Link) -> std::io::Result<Holdings> {
        self.host.attachment = attachment.into();
        self.host.uplink.link.send_replace(Some(agent.clone()));
        self.host.updates.note(&self.host.attachment, agent);
        self.journal.take_finished();
        self.agent = Some(agent.clone());
        self.undelivered =
            self.journal.held().filter(|id| !self.running.contains_key(*id)).cloned().collect();
        // Ids rise with time, so a cron's runs arrive in their order.
        self.undelivered.make_contiguous().sort();
        self.running.values_mut().for_each(|running| running.reported_bytes = None);
        self.plan_chores();
        let waiting = self.waiting.iter().map(|instruct| instruct.execution_id().to_owned());
        let executions = self.journal.held().cloned().chain(waiting).collect();
        Ok(Holdings {
            journal_id: self.journal.identity()?,
            journal_seq: self.journal.admitted(),
            executions,
            version: Some(crate::VERSION.into()),
        })
    }

    /// Kept on disk for the crons that this host fires before it next hears from a scheduler.
    fn configure(&mut self, configuration: Configuration) {
        if configuration != *self.host.configuration
            && let Err(error) = kept::save(SETTINGS_FILE, &configuration)
        {
            tracing::warn!("these settings last only until the keeper stops: {error}");
        }
        drover_startup::set_log_level(configuration.log_level.as_deref());
        self.host.configuration = configuration.into();
    }

    /// Ahead of their slots, at which there may be no scheduler.
    fn fetch_for_crons(&mut self) {
        let (packages, Surroundings { cache, uplink, .. }) = (self.crons.packages(), self.host.clone());
        *cache.pinned.lock() = packages.iter().map(|package| package.digest.clone()).collect();
        self.prefetches = JoinSet::new();
        self.prefetches.spawn(async move {
            for package in packages {
                if let Err(error) = cache.install(&package, &uplink).await {
                    tracing::warn!("cannot fetch the module of a cron: {error:#}");
                }
            }
        });
    }

    fn knows(&self, id: &str) -> bool {
        self.journal.knows(id) || self.waiting.iter().any(|waiting| waiting.execution_id() == id)
    }

    fn accept(&mut self, instruct: Instruct) {
        let id = instruct.execution_id();
        if instruct.cancel == Some(true) {
            self.cancel(id);
        } else if self.knows(id) {
            tracing::warn!("execution {id} was sent again; it is not started twice");
        } else if instruct.deadline_ms.is_some_and(|deadline| clock_ms() > deadline) {
            self.finish(not_run(
                &instruct,
                Ending::EXPIRED,
                "it reached the host after its time for delivery",
            ));
        } else if let Some(why) = instruct.slot.as_ref().and_then(|slot| self.clash(slot)) {
            self.finish(not_run(&instruct, Ending::SKIPPED, why));
        } else if self.waiting.len() >= MAX_WAITING {
            let why = format!("not started: {MAX_WAITING} commands are already waiting on this host");
            self.finish(not_run(&instruct, Ending::NOT_STARTED, why));
        } else {
            self.waiting.push_back(instruct);
        }
    }

    /// Why the scheduler's run of a cron must give way to what this host has fired by itself.
    fn clash(&self, slot: &Slot) -> Option<&'static str> {
        let mut own_runs =
            self.running.values().flat_map(|running| &running.slot).filter(|own| own.ticket.is_some());
        let is_plausible = |slots: &std::ops::RangeInclusive<i64>| {
            *slots.end() <= drover_startup::wall_ms().max(slot.scheduled_ms) + CORRECTION_MS
        };
        if slot.on_request != Some(true)
            && self
                .journal
                .handled(&slot.cron_id)
                .filter(is_plausible)
                .is_some_and(|slots| slots.contains(&slot.scheduled_ms))
        {
            return Some("the host has dealt with this slot by itself");
        }
        (slot.exclusive == Some(true) && own_runs.any(|own| own.cron_id == slot.cron_id))
            .then_some("the run before had not ended")
    }

    fn room(&self) -> usize {
        (self.host.configuration.max_running.unwrap_or(self.host.attachment.max_running) as usize)
            .saturating_sub(self.running.len())
    }

    fn room_for_crons(&self) -> usize {
        if self.journal.is_full() { 0 } else { self.room() }
    }

    /// Their runs go first, since a slot cannot wait long.
    fn fire_crons(&mut self) {
        let room = self.room_for_crons();
        if room == 0 || Instant::now() < self.crons_wait_until {
            return;
        }
        let slots = || {
            self.running
                .values()
                .flat_map(|running| &running.slot)
                .chain(self.waiting.iter().flat_map(|waiting| &waiting.slot))
        };
        for run in self.crons.fire(room, |id| slots().any(|slot| slot.cron_id == id), &mut self.journal) {
            self.waiting.push_front(run);
        }
        self.start_waiting();
    }

    fn cancel(&mut self, id: &str) {
        if let Some(running) = self.running.get_mut(id) {
            running.cancel.take();
        } else if let Some(at) = self.waiting.iter().position(|waiting| waiting.execution_id() == id) {
            let instruct = self.waiting.remove(at).expect("just found");
            self.finish(not_run(&instruct, Ending::CANCELLED, "cancelled before it started"));
        }
    }

    /// Starts as many as there are free slots for, after one sync for all of them.
    fn start_waiting(&mut self) {
        while self.room() > 0 && !self.waiting.is_empty() {
            let count = self.waiting.len().min(self.room());
            let mut turn: Vec<Instruct> = self.waiting.drain(..count).collect();
            // Each of two streams may fill its limit.
            let largest = 2 * self.host.configuration.output_limit_bytes as u64;
            let fitting = self.journal.room_for(largest).saturating_sub(self.running.len());
            for instruct in turn.split_off(fitting.min(count)) {
                let why =
                    format!("not started: the host's disk has no room for a result of up to {largest} bytes");
                self.finish(not_run(&instruct, Ending::NOT_STARTED, why));
            }
            let recorded = turn
                .iter()
                .try_for_each(|instruct| self.journal.admit(instruct))
                .and_then(|()| self.journal.sync());
            for instruct in turn {
                match &recorded {
                    Ok(()) => self.start(instruct),
                    Err(error) => {
                        let why = format!("not started: the host cannot write its journal: {error}");
                        self.finish(not_run(&instruct, Ending::NOT_STARTED, why));
                    }
                }
            }
        }
    }

    /// Counts it as running. Returns its output, and what tells it of a cancel.
    fn watch(&mut self, instruct: &Instruct) -> (LiveOutput, oneshot::Receiver<()>) {
        let mask = Mask::new(instruct.secrets.iter().flatten().map(|(_, value)| value));
        let ((cancel, cancelled), output) =
            (oneshot::channel(), LiveOutput::new(self.host.configuration.output_limit_bytes as usize, mask));
        let running = Running {
            began: Instant::now(),
            output: output.clone(),
            reported_bytes: None,
            slot: instruct.slot.clone(),
            cancel: Some(cancel),
        };
        self.running.insert(instruct.execution_id().into(), running);
        (output, cancelled)
    }

    fn start(&mut self, instruct: Instruct) {
        tracing::debug!("starting execution {}", instruct.execution_id());
        let (output, cancelled) = self.watch(&instruct);
        self.endings.spawn(execution::run(instruct, self.host.clone(), output, cancelled));
        self.plan_chores();
    }

    fn finish(&mut self, result: Reinstruct) {
        let id = result.execution_id().to_owned();
        self.running.remove(&id);
        if let Some(call) = self.synchronous_calls.remove(&id) {
            call.reply::<InvokeSync>(&result);
        }
        result
            .ins
            .iter()
            .flat_map(|instruct| &instruct.slot)
            .for_each(|slot| self.crons.note_end(&slot.cron_id));
        self.journal.finish(result);
    }

    fn deliver(&mut self) {
        for id in self.journal.take_finished() {
            self.undelivered.push_back(id);
            self.plan_chores();
        }
        let Some(agent) = &self.agent else { return };
        while self.deliveries.len() < MAX_DELIVERIES
            && let Some(id) = self.undelivered.pop_front()
        {
            let Some(result) = self.journal.result(&id) else { continue };
            let reply = agent.call::<DataTransport>(&result);
            self.deliveries.spawn(async move {
                let reply = reply.await;
                if let Err(error) = &reply {
                    tracing::debug!("the result of {id} is not committed yet: {error}");
                    sleep(REDELIVERY_PAUSE).await;
                }
                (id, reply)
            });
        }
    }

    fn read_output(&self, request: &OutputRequest) -> Option<OutputSlice> {
        if let Some(running) = self.running.get(&request.id) {
            return Some(running.output.slice(request));
        }
        let result = self.journal.result(&request.id)?;
        let stream = if request.stderr { result.stderr } else { result.stdout };
        Some(stream.unwrap_or_default().slice(request.offset, request.limit as usize))
    }

    fn plan_chores(&mut self) {
        self.chores_due.get_or_insert_with(|| Instant::now() + CHORES_DELAY);
    }

    fn do_chores(&mut self) {
        self.chores_due = None;
        if self.journal.held().len() > self.running.len()
            && let Err(error) = self.journal.sync()
        {
            tracing::warn!("cannot sync the journal: {error}");
        }
        let journal_seq = self.journal.admitted();
        let changed = self.running.iter_mut().filter_map(|(id, running)| {
            let (output_bytes, age_ms) = (running.output.total(), running.began.elapsed().as_millis() as i64);
            let is_news = running.reported_bytes.replace(output_bytes) != Some(output_bytes);
            is_news.then(|| Progress {
                id: id.clone(),
                age_ms,
                output_bytes,
                journal_seq,
                slot: running.slot.clone().filter(|slot| slot.ticket.is_some()),
            })
        });
        let progress: Vec<Progress> = changed.collect();
        if let Some(agent) = self.agent.as_ref().filter(|_| !progress.is_empty()) {
            agent.notify::<ReportProgress>(&progress);
        }
    }
}
