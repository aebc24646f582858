//! More hosts than one machine has room for agents. Each enrols, holds its own TLS link, sends heartbeats and
//! reconnects as an agent does, with the same link code, but keeps no journal and makes up its results instead of running anything.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use drover_e2e::{Fleet, Process, Scheduler, binary};
use drover_link::tls::{self, Credentials};
use drover_link::{Backoff, Call, Calls, JoinToken, Link, Options};
use drover_schema::methods::{Beat, DataTransport, Enrol, InvokeAsync, InvokeSync, Method, SayHello};
use drover_schema::{
    Captured, Ending, Enrolment, Heartbeat, Hello, Holdings, Instruct, PROTOCOLS, Reinstruct,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::json;
use tokio::net::TcpStream;

/// The argument with which this program starts itself to hold some of the hosts.
pub const ARGUMENT: &str = "--swarm";
/// A process may open only so many files.
const HOSTS_PER_PROCESS: usize = 5000;
const JOINING_AT_ONCE: usize = 20;
const JOINED: &str = "all have joined";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

pub fn name(number: usize) -> String {
    format!("{}-{number:05}", ["web", "db", "cache"][number % 3])
}

/// Shares the hosts out among the schedulers. They are online for as long as the processes last.
pub fn start(fleet: &Fleet, hosts: usize) -> Vec<Process> {
    let token = fleet.join_token(json!({"uses": hosts}));
    let schedulers = std::iter::once(&fleet.scheduler).chain(&fleet.peers).cycle();
    let start = |(first, scheduler): (usize, &Scheduler)| {
        let numbers = [first, hosts.min(first + HOSTS_PER_PROCESS)].map(|number| number.to_string());
        let mut command = Command::new(binary("drover-bench"));
        command.args([ARGUMENT, &token, &scheduler.address]).args(numbers);
        Process::start(&mut command, &fleet.path(&format!("swarm-{first}.log")))
    };
    let mut processes: Vec<Process> =
        (0..hosts).step_by(HOSTS_PER_PROCESS).zip(schedulers).map(start).collect();
    for process in &mut processes {
        while !process.log().contains(JOINED) {
            assert_eq!(process.status(), None, "the hosts could not join");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    processes
}

/// What each of those processes does.
pub fn hold(arguments: &[String]) -> Result<()> {
    let [token, address, first, end] = arguments else { bail!("this is for the benchmarks to start") };
    let token: JoinToken = token.parse().map_err(|why| anyhow!("{why}"))?;
    let (token, first, end) =
        (&JoinToken { address: address.clone(), ..token }, first.parse()?, end.parse()?);
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let joining = (first..first + JOINING_AT_ONCE).map(async |first| {
        for number in (first..end).step_by(JOINING_AT_ONCE) {
            join(token, number).await?;
        }
        anyhow::Ok(())
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        futures_util::future::try_join_all(joining).await?;
        println!("{JOINED}");
        std::future::pending().await
    })
}

async fn dial(token: &JoinToken, credentials: Option<Credentials>) -> Result<(Link, Calls)> {
    let stream = TcpStream::connect(&token.address).await?;
    stream.set_nodelay(true)?;
    Ok(Link::start(tls::connect(stream, token.ca, credentials).await?, Options::AGENT))
}

async fn join(token: &JoinToken, number: usize) -> Result<()> {
    let (name, began) = (name(number), Instant::now());
    let key = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new()).ok().context("no key")?;
    let public_key =
        Ed25519KeyPair::from_pkcs8(key.as_ref()).ok().context("no key")?.public_key().as_ref().into();
    let enrolment =
        Enrolment { secret: token.secret.clone(), name: name.clone(), public_key, place: name.clone() };
    let (link, _calls) = dial(token, None).await?;
    let enrolled = link.call::<Enrol>(&enrolment).await?;
    link.close("enrolled");
    let certificate = enrolled.certificate.with_context(|| format!("{:?}", enrolled.refusal))?;
    let expires_ms = certificate.expires_ms;
    let heartbeat = move |facts: Option<BTreeMap<String, String>>| Heartbeat {
        release_key: None,
        clock_ms: began.elapsed().as_millis() as i64,
        wall_ms: chrono::Utc::now().timestamp_millis(),
        certificate_expires_ms: expires_ms,
        facts,
    };
    let facts = [("os", "linux"), ("arch", "x86_64"), ("distribution", "debian"), ("hostname", &name)];
    let hello = Hello {
        oldest_protocol: *PROTOCOLS.start(),
        newest_protocol: *PROTOCOLS.end(),
        version: env!("CARGO_PKG_VERSION").into(),
        place: name.clone(),
        earlier_sessions: Vec::new(),
        session: name.clone(),
        holdings: Holdings {
            version: None,
            journal_id: name.clone(),
            journal_seq: 0,
            executions: Vec::new(),
        },
        heartbeat: heartbeat(Some(facts.map(|(name, value)| (name.into(), value.into())).into())),
    };
    let token = token.clone();
    let connect = async move || {
        let credentials = Credentials {
            chain: vec![certificate.der.clone().into()],
            key: PrivatePkcs8KeyDer::from(key.as_ref().to_vec()).into(),
        };
        let (link, mut calls) = dial(&token, Some(credentials)).await?;
        let answering = link.clone();
        let served = tokio::spawn(async move {
            while let Ok(call) = calls.next().await {
                answer(call, &answering, number);
            }
        });
        let refusal = link
            .call::<SayHello>(&Hello { heartbeat: heartbeat(hello.heartbeat.facts.clone()), ..hello.clone() })
            .await?
            .refusal;
        ensure!(refusal.is_none(), "{refusal:?}");
        tokio::spawn(async move {
            while link.call::<Beat>(&heartbeat(None)).await.is_ok() {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            }
        });
        anyhow::Ok(served)
    };
    let mut served = connect().await?;
    tokio::spawn(async move {
        loop {
            let _ = served.await;
            let mut backoff = Backoff::default();
            served = loop {
                tokio::time::sleep(backoff.next_pause()).await;
                if let Ok(served) = connect().await {
                    break served;
                }
            };
        }
    });
    Ok(())
}

fn answer(mut call: Call, link: &Link, number: usize) {
    if call.method() == InvokeSync::NAME {
        let Ok(ping) = call.argument::<InvokeSync>() else { return };
        let pong = Reinstruct {
            memo: Some("pong".into()),
            exit_code: Some(0),
            ..Reinstruct::answering(&ping, Ending::EXITED)
        };
        return call.reply::<InvokeSync>(&pong);
    }
    if call.method() != InvokeAsync::NAME {
        return call.reply_text(Some(&String::new()));
    }
    let Ok(instructs) = call.argument::<InvokeAsync>() else { return };
    call.reply::<InvokeAsync>(&instructs.iter().map(|instruct| instruct.execution_id().into()).collect());
    for instruct in instructs {
        tokio::spawn(link.call::<DataTransport>(&result(&instruct, number)));
    }
}

/// One host in a hundred differs from the rest, in one of ten ways.
fn result(instruct: &Instruct, number: usize) -> Reinstruct {
    let odd = number.is_multiple_of(100).then_some(number / 100 % 10);
    let head = format!("openssl 3.0.{}\nzlib 1.3\n", odd.unwrap_or(15)).into_bytes();
    Reinstruct {
        exit_code: Some((odd == Some(0)).into()),
        costtime: Some(1),
        stdout: Some(Captured { total: head.len() as i64, head, tail: Vec::new() }),
        ..Reinstruct::answering(instruct, Ending::EXITED)
    }
}
