//! The agent's life: enrol once, then keep a link to the scheduler and relay between it and the keeper.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use drover_link::{Backoff, Calls, JoinToken, Link};
use drover_model::releases::Component;
use drover_schema::methods::{Attach, Beat, Enrol, Method, Propose, SayHello};
use drover_schema::{Attachment, Heartbeat, Hello, PROTOCOLS, Proposal, Refusal, ReleaseKey};
use drover_update::{Build, Builds, Candidate, signing};
use tokio::time::{Instant, sleep, timeout};

use crate::identity::{Enrolment, Identity};
use crate::registration::Registration;
use crate::schedulers::Choice;
use crate::{Options, VERSION, dial, facts, keeper, rehearsal, relay};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const HEARTBEATS_PER_FACT_CHECK: usize = 12;
const TRIAL_TIME: Duration = Duration::from_secs(2);

enum Failure {
    Passing(anyhow::Error),
    Permanent(anyhow::Error),
    /// No fault: a new build is to be tried.
    Proposed,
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

fn propose(builds: &Builds, Proposal { version, digest, within_s, attempt }: Proposal) -> anyhow::Result<()> {
    builds.propose(Candidate { build: Build { version, digest }, within_s: within_s as u32, attempt })
}

struct Agent<'a> {
    options: &'a Options,
    builds: Builds,
    place: String,
    /// The last release key that a scheduler has told of.
    release_key: Option<String>,
    identity: Identity,
    keeper: Option<(Link, Calls)>,
    registration: &'a mut Option<Registration>,
    choice: Choice,
    /// The schedulers have changed since this host last looked for its favourite among them.
    may_move: bool,
    /// The last version in ZooKeeper for which a link was given up.
    chased_config: i64,
    backoff: Backoff,
    last_complaint: String,
}

fn own_name(options: &Options) -> String {
    options.name.clone().unwrap_or_else(drover_startup::host_name)
}

/// Returns when a new build is to be tried, or with --enrol once it is enrolled. It fails only when trying again cannot help.
pub async fn stay_connected(
    options: &Options,
    folder: &Path,
    registration: &mut Option<Registration>,
) -> anyhow::Result<()> {
    let identity = Identity::load_or_create()?;
    if let (Some(enrolment), Some(name)) = (&identity.enrolment, &options.name)
        && !enrolment.name.eq_ignore_ascii_case(name)
    {
        tracing::warn!("this data folder is enrolled as {}, so --name {name} has no effect", enrolment.name);
    }
    let (place, choice) = (
        facts::place(folder),
        Choice::new(
            &identity.enrolment.as_ref().map_or_else(|| own_name(options), |known| known.name.clone()),
        ),
    );
    let mut agent = Agent {
        options,
        builds: Builds::new(folder, Component::Agent),
        place,
        release_key: None,
        identity,
        keeper: None,
        registration,
        choice,
        may_move: false,
        chased_config: 0,
        backoff: Backoff::default(),
        last_complaint: String::new(),
    };
    if options.enrol {
        return match &agent.identity.enrolment {
            Some(enrolment) => {
                tracing::info!("already enrolled as {}", enrolment.name);
                Ok(())
            }
            None => match agent.enrol().await {
                Err(Failure::Passing(error) | Failure::Permanent(error)) => Err(error),
                _ => Ok(()),
            },
        };
    }
    if drover_update::is_on_trial() {
        rehearsal::run(options).await.context("this build's keeper does not work")?;
    }
    agent.register();
    loop {
        let Err(failure) = agent.connect().await;
        let complaint = match failure {
            Failure::Proposed => return Ok(()),
            // The build that it is to replace may still be welcome.
            Failure::Permanent(error) if drover_update::is_on_trial() => return Err(error),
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
        sleep(agent.backoff.next_pause()).await;
    }
}

impl Agent<'_> {
    /// `joined` is from the join token. Returns the address that answered, which is a suspect until it has proved good.
    async fn dial(&mut self, joined: &str, ca: [u8; 32]) -> anyhow::Result<(String, Link, Calls)> {
        let found = self.registration.as_ref().map(Registration::found).unwrap_or_default();
        let order = match self.options.scheduler.is_empty() {
            true => self.choice.order(&[
                &[&self.identity.cluster.schedulers[..], &found.schedulers].concat(),
                &joined.split(',').map(Into::into).collect::<Vec<_>>(),
            ]),
            false => self.choice.order(&[&self.options.scheduler]),
        };
        let (address, link, calls) =
            dial::first_to_answer(order, self.options.proxy.as_ref(), ca, &self.identity).await?;
        self.choice.suspect(&address);
        Ok((address, link, calls))
    }

    /// ZooKeeper cannot be reached through a proxy.
    fn register(&mut self) {
        let wanted = self.identity.registry_access().filter(|_| self.options.proxy.is_none());
        if wanted.as_ref().map(|(access, _)| access)
            != self.registration.as_ref().map(|registration| &registration.access)
        {
            *self.registration = wanted.map(|(access, host_name)| Registration::start(access, host_name));
        }
    }

    /// Held while the scheduler is out of reach, so that the keeper stays and fires this host's crons.
    async fn hold_keeper(&mut self) -> anyhow::Result<()> {
        if self.keeper.as_ref().is_none_or(|(link, _)| link.is_closed()) {
            self.keeper = Some(keeper::connect(self.options, ".".as_ref()).await?);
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
        let name = own_name(self.options);
        let public_key = self.identity.public_key().map_err(Failure::Permanent)?;
        let request = drover_schema::Enrolment {
            secret: token.secret,
            name: name.clone(),
            public_key,
            place: self.place.clone(),
        };
        let (_, link, _calls) = self.dial(&token.address, token.ca).await?;
        let reply = link.call::<Enrol>(&request).await.context("cannot enrol")?;
        heed(reply.refusal)?;
        self.choice.forgive_all();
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
        let (address, scheduler, mut from_scheduler) = self.dial(&enrolment.scheduler, enrolment.ca).await?;
        // Each link gets its own connection to the keeper, which serves one at a time. So the holdings
        // include all that came over any earlier link, and what they lack was never started.
        let (keeper, mut from_keeper) = self.keeper.take().expect("connected above");
        let (failed_attempt, failure) = self.builds.failure().unzip();
        let attachment = Attachment {
            version: (!drover_update::is_on_trial()).then(|| VERSION.into()),
            failed_attempt,
            failure,
            host_name: enrolment.name.clone(),
            max_running: self.options.max_running.get() as i64,
            reboot_command: self.options.reboot_command.clone(),
            allowed_modules: self.options.allowed_modules.to_string_lossy().into(),
        };
        let holdings = keeper.call::<Attach>(&attachment).await.context("the keeper has gone")?;
        let (earlier_sessions, session) = self.identity.begin_session();
        let (options, builds, keeper_version) = (self.options, self.builds.clone(), holdings.version.clone());
        let gather = || {
            let mut facts = facts::gather(options.boot_id_file.as_deref());
            facts.extend(keeper_version.clone().map(|version| ("keeper_version".into(), version)));
            facts
        };
        let facts = gather();
        let hello = Hello {
            oldest_protocol: *PROTOCOLS.start(),
            newest_protocol: *PROTOCOLS.end(),
            version: VERSION.into(),
            place: self.place.clone(),
            earlier_sessions,
            session,
            holdings,
            heartbeat: self.heartbeat(Some(facts.clone())),
        };
        let config_version = Cell::new(0);
        // Work may come before the welcome, and more of it than the link holds unread.
        let mut welcome = std::pin::pin!(scheduler.call::<SayHello>(&hello));
        let welcome = loop {
            tokio::select! {
                welcome = &mut welcome => break welcome,
                Ok(call) = from_scheduler.next() => relay::from_scheduler(call, &keeper, options, &config_version),
            }
        };
        let welcome = welcome.context("the scheduler did not welcome this agent")?;
        heed(welcome.refusal)?;
        tracing::info!("connected as {} to {address}", enrolment.name);
        self.identity.remember(|cluster| cluster.registry = welcome.registry.map(Into::into));
        self.register();
        self.last_complaint.clear();

        let connected_at = Instant::now();
        let relaying = async {
            loop {
                tokio::select! {
                    call = from_scheduler.next() => relay::from_scheduler(call.context("lost the link")?, &keeper, options, &config_version),
                    call = from_keeper.next() => match call.context("the keeper has gone")? {
                        mut call if call.method() == Propose::NAME => return propose(&builds, call.argument::<Propose>()?),
                        call => relay::from_keeper(call, &scheduler),
                    },
                }
            }
        };
        let ending = tokio::select! {
            ending = relaying => ending.map_or_else(Failure::Passing, |()| Failure::Proposed),
            Err(error) = self.beat(&address, &scheduler, facts, gather, &config_version) => Failure::Passing(error),
        };
        // A link that fails as soon as it is made keeps backing off.
        if connected_at.elapsed() > self.backoff.within {
            self.backoff = Backoff::default();
            self.choice.forgive_all();
            if Some(scheduler.silent_for()) >= drover_link::Options::AGENT.max_silence {
                self.choice.suspect(&address);
            }
        }
        Err(ending)
    }

    fn heartbeat(&self, facts: Option<BTreeMap<String, String>>) -> Heartbeat {
        let certificate_expires_ms =
            self.identity.enrolment.as_ref().map_or(0, |known| known.certificate_expires_ms);
        Heartbeat {
            clock_ms: facts::clock_ms(),
            wall_ms: drover_startup::wall_ms(),
            certificate_expires_ms,
            facts,
            release_key: self.release_key.clone(),
        }
    }

    async fn beat(
        &mut self,
        address: &str,
        scheduler: &Link,
        mut reported: BTreeMap<String, String>,
        gather: impl Fn() -> BTreeMap<String, String>,
        config_version: &Cell<i64>,
    ) -> anyhow::Result<Infallible> {
        let mut count = 0;
        loop {
            count += 1;
            let changed =
                (count % HEARTBEATS_PER_FACT_CHECK == 0).then(&gather).filter(|facts| *facts != reported);
            let reply =
                scheduler.call::<Beat>(&self.heartbeat(changed.clone())).await.context("lost the link")?;
            reported = changed.unwrap_or(reported);
            if drover_update::is_on_trial() {
                drover_update::report_ready(VERSION);
            }
            if let Some(chain) = reply.release_keys {
                match signing::pin(".".as_ref(), &ReleaseKey::pairs(&chain)) {
                    Ok(_) => self.release_key = chain.last().map(|last| last.public_key.clone()),
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
            match reply.renewed.map(|certificate| self.identity.renew(certificate)) {
                Some(Ok(())) => {
                    tracing::info!("renewed this host's certificate");
                    self.register();
                }
                Some(Err(error)) => {
                    tracing::warn!("the renewed certificate lasts only until a restart: {error:#}")
                }
                None => {}
            }
            if let Some(schedulers) = reply.schedulers.filter(|schedulers| !schedulers.is_empty()) {
                self.may_move |= self.identity.remember(|cluster| cluster.schedulers = schedulers);
            }
            if count > 1
                && let Some(favourite) = self.better_than(address).await
            {
                bail!("moving to the scheduler at {favourite}");
            }
            let published = self
                .registration
                .as_ref()
                .and_then(|registration| registration.found().config_version)
                .unwrap_or_default();
            sleep(HEARTBEAT_INTERVAL).await;
            if published > config_version.get().max(self.chased_config) {
                self.chased_config = published;
                bail!("ZooKeeper has settings that have not come over the link");
            }
        }
    }

    /// This host's favourite scheduler, if that has come into use and answers.
    async fn better_than(&mut self, address: &str) -> Option<String> {
        let may_move = std::mem::take(&mut self.may_move) && self.options.scheduler.is_empty();
        let favourite = self
            .choice
            .favourite(&self.identity.cluster.schedulers)
            .filter(|favourite| may_move && *favourite != address)?;
        let trial = dial::dial(
            favourite,
            self.options.proxy.as_ref(),
            self.identity.enrolment.as_ref()?.ca,
            self.identity.credentials(),
        );
        timeout(TRIAL_TIME, trial).await.ok()?.ok().map(|_| favourite.clone())
    }
}
