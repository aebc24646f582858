//! The agent's life: enrol once, then keep a link to the scheduler and relay between it and the keeper.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use drover_link::{Call, Calls, JoinToken, Link};
use drover_schema::methods::{
    AssignCrons, Attach, Beat, Configure, DataTransport, Enrol, InvokeAsync, InvokeSync, Method, Probe,
    ReadCrontabs, ReadFile, ReadOutput, ReportProgress, SayHello, WriteFile,
};
use drover_schema::{Attachment, Ending, Heartbeat, Hello, PROTOCOLS, Refusal, Reinstruct};
use tokio::time::{Instant, sleep};

use crate::identity::{Enrolment, Identity};
use crate::{Options, crontabs, dial, facts, keeper};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const HEARTBEATS_PER_FACT_CHECK: usize = 12;
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// Well under the 15 s after which a scheduler that has just started gives a host up.
const LONGEST_RETRY: Duration = Duration::from_secs(5);

enum Failure {
    Passing(anyhow::Error),
    Permanent(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

fn heed(refusal: Option<Refusal>) -> Result<(), Failure> {
    let Some(Refusal { reason, permanent }) = refusal else { return Ok(()) };
    let error = anyhow!("the scheduler refused this agent: {reason}");
    Err(if permanent { Failure::Permanent(error) } else { Failure::Passing(error) })
}

struct Agent<'a> {
    options: &'a Options,
    place: String,
    identity: Identity,
    keeper: Option<(Link, Calls)>,
    retry_within: Duration,
    last_complaint: String,
}

/// Returns only when trying again cannot help.
pub async fn stay_connected(options: &Options, folder: &Path) -> anyhow::Result<()> {
    let identity = Identity::load_or_create()?;
    if let (Some(enrolment), Some(name)) = (&identity.enrolment, &options.name)
        && !enrolment.name.eq_ignore_ascii_case(name)
    {
        tracing::warn!("this data folder is enrolled as {}, so --name {name} has no effect", enrolment.name);
    }
    let place = facts::place(folder);
    let mut agent = Agent {
        options,
        place,
        identity,
        keeper: None,
        retry_within: FIRST_RETRY,
        last_complaint: String::new(),
    };
    loop {
        let Err(failure) = agent.connect().await;
        let complaint = match failure {
            Failure::Permanent(error) => {
                keeper::forget_crons();
                return Err(error);
            }
            Failure::Passing(error) => format!("{error:#}"),
        };
        if complaint != agent.last_complaint {
            tracing::warn!("{complaint}; trying again");
            agent.last_complaint = complaint;
        }
        if agent.identity.enrolment.is_some() {
            // A failure here comes again, and is told of, at the next attempt.
            let _ = agent.hold_keeper().await;
        }
        sleep(agent.retry_within.mul_f64(0.3 + 0.7 * fastrand::f64())).await;
        agent.retry_within = (agent.retry_within * 2).min(LONGEST_RETRY);
    }
}

impl Agent<'_> {
    async fn dial(&self, address: &str, ca: [u8; 32]) -> anyhow::Result<(Link, Calls)> {
        let address = self.options.scheduler.as_deref().unwrap_or(address);
        dial::dial(address, self.options.proxy.as_ref(), ca, self.identity.credentials()).await
    }

    /// Held while the scheduler is out of reach, so that the keeper stays and fires this host's crons.
    async fn hold_keeper(&mut self) -> anyhow::Result<()> {
        if self.keeper.as_ref().is_none_or(|(link, _)| link.is_closed()) {
            self.keeper = Some(keeper::connect(self.options).await?);
        }
        Ok(())
    }

    async fn enrol(&mut self) -> Result<Enrolment, Failure> {
        let token = self
            .options
            .join
            .as_ref()
            .ok_or("this host is not enrolled yet: give --join a token from `drover join-token`");
        let token: JoinToken =
            token.and_then(|text| text.parse()).map_err(|why| Failure::Permanent(anyhow!(why)))?;
        let name = self.options.name.clone().unwrap_or_else(drover_startup::host_name);
        let public_key = self.identity.public_key().map_err(Failure::Permanent)?;
        let request = drover_schema::Enrolment {
            secret: token.secret,
            name: name.clone(),
            public_key,
            place: self.place.clone(),
        };
        let (link, _calls) = self.dial(&token.address, token.ca).await?;
        let reply = link.call::<Enrol>(&request).await.context("cannot enrol")?;
        heed(reply.refusal)?;
        let certificate = reply.certificate.context("the scheduler sent no certificate")?;
        let enrolment = Enrolment {
            name,
            scheduler: token.address,
            ca: token.ca,
            certificate: certificate.der,
            certificate_expires_ms: certificate.expires_ms,
        };
        self.identity.enrolment = Some(enrolment.clone());
        self.identity.save().map_err(Failure::Permanent)?;
        tracing::info!("enrolled as {}", enrolment.name);
        Ok(enrolment)
    }

    async fn connect(&mut self) -> Result<Infallible, Failure> {
        let enrolment = match self.identity.enrolment.clone() {
            Some(enrolment) => enrolment,
            None => self.enrol().await?,
        };
        self.hold_keeper().await?;
        let (scheduler, mut from_scheduler) = self.dial(&enrolment.scheduler, enrolment.ca).await?;
        // Each link gets its own connection to the keeper, which serves one at a time. So the holdings
        // include all that came over any earlier link, and what they lack was never started.
        let (keeper, mut from_keeper) = self.keeper.take().expect("connected above");
        let attachment = Attachment {
            host_name: enrolment.name.clone(),
            max_running: self.options.max_running.get() as i64,
            reboot_command: self.options.reboot_command.clone(),
            allowed_modules: self.options.allowed_modules.to_string_lossy().into(),
        };
        let holdings = keeper.call::<Attach>(&attachment).await.context("the keeper has gone")?;
        let (earlier_sessions, session) = self.identity.begin_session();
        let (options, facts) = (self.options, facts::gather(&self.options.boot_id_file));
        let hello = Hello {
            oldest_protocol: *PROTOCOLS.start(),
            newest_protocol: *PROTOCOLS.end(),
            version: env!("CARGO_PKG_VERSION").into(),
            place: self.place.clone(),
            earlier_sessions,
            session,
            holdings,
            heartbeat: self.heartbeat(Some(facts.clone())),
        };
        // Work may come before the welcome, and more of it than the link holds unread.
        let mut welcome = std::pin::pin!(scheduler.call::<SayHello>(&hello));
        let welcome = loop {
            tokio::select! {
                welcome = &mut welcome => break welcome,
                Ok(call) = from_scheduler.next() => take_from_scheduler(call, &keeper, options),
            }
        };
        heed(welcome.context("the scheduler did not welcome this agent")?.refusal)?;
        tracing::info!("connected as {}", enrolment.name);
        self.last_complaint.clear();

        let connected_at = Instant::now();
        let relaying = async {
            loop {
                tokio::select! {
                    call = from_scheduler.next() => take_from_scheduler(call.context("lost the link")?, &keeper, options),
                    call = from_keeper.next() => take_from_keeper(call.context("the keeper has gone")?, &scheduler),
                }
            }
        };
        let ending: anyhow::Result<Infallible> = tokio::select! {
            ending = relaying => ending,
            ending = self.beat(&scheduler, facts) => ending.context("lost the link"),
        };
        // A link that fails as soon as it is made keeps backing off.
        if connected_at.elapsed() > self.retry_within {
            self.retry_within = FIRST_RETRY;
        }
        Ok(ending?)
    }

    fn heartbeat(&self, facts: Option<BTreeMap<String, String>>) -> Heartbeat {
        let certificate_expires_ms =
            self.identity.enrolment.as_ref().map_or(0, |known| known.certificate_expires_ms);
        Heartbeat {
            clock_ms: facts::clock_ms(),
            wall_ms: drover_startup::wall_ms(),
            certificate_expires_ms,
            facts,
        }
    }

    async fn beat(
        &mut self,
        scheduler: &Link,
        mut reported: BTreeMap<String, String>,
    ) -> anyhow::Result<Infallible> {
        let mut count = 0;
        loop {
            count += 1;
            let changed = (count % HEARTBEATS_PER_FACT_CHECK == 0)
                .then(|| facts::gather(&self.options.boot_id_file))
                .filter(|facts| *facts != reported);
            let reply = scheduler.call::<Beat>(&self.heartbeat(changed.clone())).await?;
            reported = changed.unwrap_or(reported);
            match reply.renewed.map(|certificate| self.identity.renew(certificate)) {
                Some(Ok(())) => tracing::info!("renewed this host's certificate"),
                Some(Err(error)) => {
                    tracing::warn!("the renewed certificate lasts only until a restart: {error:#}")
                }
                None => {}
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }
}

fn take_from_scheduler(mut call: Call, keeper: &Link, options: &Options) {
    match call.method() {
        AssignCrons::NAME => relay::<AssignCrons>(call, keeper),
        Configure::NAME => {
            if let Ok(configuration) = call.argument::<Configure>() {
                drover_startup::set_log_level(configuration.log_level.as_deref());
                forward::<Configure>(call, &configuration, keeper);
            }
        }
        ReadCrontabs::NAME => {
            let root = options.crontab_root.clone();
            tokio::task::spawn_blocking(move || call.reply::<ReadCrontabs>(&crontabs::read(&root)));
        }
        InvokeAsync::NAME => relay::<InvokeAsync>(call, keeper),
        ReadOutput::NAME => relay::<ReadOutput>(call, keeper),
        Probe::NAME => call.reply::<Probe>(&String::new()),
        InvokeSync::NAME => match call.argument::<InvokeSync>() {
            // It changes nothing, so it needs neither the keeper nor the journal.
            Ok(ping) if ping.instruct.as_deref() == Some("ping") => {
                let pong = Reinstruct {
                    memo: Some("pong".into()),
                    exit_code: Some(0),
                    ..Reinstruct::answering(&ping, Ending::EXITED)
                };
                call.reply::<InvokeSync>(&pong);
            }
            Ok(instruct) => forward::<InvokeSync>(call, &instruct, keeper),
            Err(_) => {}
        },
        _ => call.refuse_unknown(),
    }
}

fn take_from_keeper(mut call: Call, scheduler: &Link) {
    match call.method() {
        DataTransport::NAME => relay::<DataTransport>(call, scheduler),
        ReadFile::NAME => relay::<ReadFile>(call, scheduler),
        WriteFile::NAME => relay::<WriteFile>(call, scheduler),
        ReportProgress::NAME => {
            if let Ok(progress) = call.argument::<ReportProgress>() {
                scheduler.notify::<ReportProgress>(&progress);
            }
        }
        _ => call.refuse_unknown(),
    }
}

fn relay<M: Method>(mut call: Call, onward: &Link) {
    if let Ok(argument) = call.argument::<M>() {
        forward::<M>(call, &argument, onward);
    }
}

fn forward<M: Method>(call: Call, argument: &M::Argument, onward: &Link) {
    let reply = onward.call::<M>(argument);
    tokio::spawn(async move { call.answer::<M>(reply.await) });
}
