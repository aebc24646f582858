//! `drover demo`: a scheduler and real agents on loopback, over the real link.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::{Args, Parser};
use drover_model::hosts::{CreateJoinToken, ListHosts, NewJoinToken};
use drover_server::Scheduler;
use tokio::process::{Child, Command};
use tokio::task::block_in_place;

use crate::client::Client;
use crate::{PROGRAM, print};

#[derive(Args)]
pub struct Demo {
    /// How many agents to start
    #[arg(long, env = "DROVER_HOSTS", default_value = "5", value_parser = clap::value_parser!(u32).range(1..=500))]
    hosts: u32,
    /// Keep everything here [default: a temporary folder]
    #[arg(long, env = "DROVER_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// For the API and dashboard
    #[arg(long, env = "DROVER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8420")]
    listen: SocketAddr,
    #[command(flatten)]
    common: drover_startup::Common,
}

#[derive(Parser)]
struct Defaults {
    #[command(flatten)]
    options: drover_server::Options,
}

impl Demo {
    pub async fn run(self) -> anyhow::Result<()> {
        drover_startup::init_logs(self.common.log);
        let scratch = tempfile::Builder::new().prefix("drover-demo-").tempdir()?;
        let folder = std::path::absolute(self.data.as_deref().unwrap_or(scratch.path()))?;
        let mut options = Defaults::try_parse_from(["drover", "--thrift-listen=127.0.0.1:0"])?.options;
        // Whatever the environment says, a demo must not touch a real scheduler's database or address.
        options.storage =
            drover_server::Storage { data: Some(folder.clone()), database: None, key_file: None };
        (options.listen, options.advertise) = (self.listen, None);
        (options.cluster.zookeeper, options.cluster.zookeeper_ca) = (Vec::new(), None);
        let scheduler =
            Scheduler::start(options, drover_server::Program { can_restart: false, ..PROGRAM }).await?;

        let token = std::fs::read_to_string(folder.join("admin.token")).context("cannot read admin.token")?;
        let client = Client::new(
            scheduler.url().into(),
            Some(token.trim().into()),
            Some(&folder.join("ca.pem")),
            false,
        )?;
        let mut agents = block_in_place(|| self.start_agents(&client, &folder, scheduler.advertised()))?;
        block_in_place(|| self.await_hosts(&client, &mut agents))?;
        let link = match scheduler.sign_in_link.clone() {
            Some(link) => link,
            None => scheduler.new_sign_in_link().await?,
        };
        let (url, drover) = (scheduler.url(), std::env::current_exe()?);
        print::line(&format!(
            r#"
Drover is running with {hosts} hosts. They are all this machine, so commands really run here, as you.

In a browser (the link works once):
  {link}

In another terminal:
  export DROVER_URL={url} DROVER_TOKEN=$(cat {token})
  {drover} run '*' -- uname -a
  curl -H "Authorization: Bearer $DROVER_TOKEN" "$DROVER_URL/api/v1/jobs?wait=10" \
    -d '{{"target": "*", "module": "shell", "params": {{"command": "uname -a"}}}}'

Ctrl-C stops it."#,
            hosts = self.hosts,
            token = quoted(&folder.join("admin.token")),
            drover = quoted(&drover),
        ));
        scheduler.run_until(drover_startup::os::stop_signal()).await.map(drop)
    }

    /// Three of every five are web hosts, and the others database hosts.
    fn start_agents(&self, client: &Client, folder: &Path, scheduler: &str) -> anyhow::Result<Vec<Child>> {
        let beside = std::env::current_exe()?.with_file_name("drover-agent");
        let program = if beside.exists() { beside } else { "drover-agent".into() };
        let (web, mut agents) = ((self.hosts * 3).div_ceil(5), Vec::new());
        for (role, number) in
            (1..=web).map(|number| ("web", number)).chain((1..=self.hosts - web).map(|number| ("db", number)))
        {
            let name = format!("{role}-{number}");
            let data = folder.join("agents").join(&name);
            let mut agent = Command::new(&program);
            agent.args(["--name", &name, "--scheduler", scheduler, "--log=error", "--data"]).arg(&data);
            agent.args(["--reboot-command", "echo a demo host does not reboot this machine >&2; false"]);
            let labels = [("role", role), ("env", "demo")].map(|(key, value)| (key.into(), value.into()));
            let input = NewJoinToken {
                labels: Some(labels.into()),
                names: Some(name),
                ttl_s: Some(60),
                ..NewJoinToken::default()
            };
            agent.env(
                "DROVER_JOIN",
                client.call(&CreateJoinToken { input: Some(input) })?.token.unwrap_or_default(),
            );
            agent
                .env_remove("DROVER_CONFIG")
                .env_remove("DROVER_PROXY")
                .stdin(Stdio::null())
                .kill_on_drop(true);
            agents.push(
                agent.spawn().context("cannot start drover-agent; it should be beside drover or on PATH")?,
            );
        }
        Ok(agents)
    }

    fn await_hosts(&self, client: &Client, agents: &mut [Child]) -> anyhow::Result<()> {
        let began = Instant::now();
        while client
            .all(|cursor, limit| ListHosts {
                target: Some("is:online".into()),
                mismatched: None,
                cursor,
                limit,
            })?
            .items
            .len()
            < self.hosts as usize
        {
            if began.elapsed() > Duration::from_secs(60)
                || agents.iter_mut().any(|agent| !matches!(agent.try_wait(), Ok(None)))
            {
                bail!("not all agents came online");
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).expect("a path has no NUL").into()
}
