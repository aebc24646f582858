//! The `drover` binary: the client commands, the scheduler, and the demo.

mod client;
mod commands;
mod demo;
mod login;
mod module_source;
mod print;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use drover_model::{Error, ErrorKind, Result};
use drover_server::{Asset, Ending, Program, Scheduler};

use self::client::Client;
use self::commands::{
    access, audit, backup, crons, files, hosts, jobs, modules, queues, releases, run, secrets, system,
};

/// A scheduler frees on one thread what it made on another, which is slow in glibc.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

static DASHBOARD: &[Asset] = include!(concat!(env!("OUT_DIR"), "/dashboard.rs"));
static PROGRAM: Program =
    Program { version: drover_update::own_version!(), dashboard: DASHBOARD, can_restart: true };

/// Runs work on a fleet of machines, and keeps the record of it.
#[derive(Parser)]
#[command(
    name = "drover",
    version = PROGRAM.version,
    after_help = "Exit status: 0 all succeeded, 1 something did not, 2 refused or bad usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print what the REST API returns
    #[arg(long, global = true)]
    json: bool,
    /// Why, for the audit log
    #[arg(long, global = true, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a shell command or script on the hosts that a target matches
    Run(run::Run),
    /// Call a module on the hosts that a target matches
    Call(run::Call),
    /// Copy a file to the hosts that a target matches
    Put(files::Put),
    /// Copy a file from the hosts that a target matches, into DIR/HOST/
    Get(files::Get),
    /// Store a file for a queue's `put` step, and print its digest
    Upload { file: std::path::PathBuf },
    /// Write, try, publish and activate modules
    #[command(subcommand)]
    Module(modules::Command),
    /// Set the values that commands get with --secret
    #[command(subcommand)]
    Secret(secrets::Command),
    /// Look at and steer jobs
    #[command(subcommand)]
    Job(jobs::Command),
    /// Run steps that depend on one another
    #[command(subcommand)]
    Queue(queues::Command),
    /// Run work on a schedule
    #[command(subcommand)]
    Cron(crons::Command),
    /// List hosts
    Hosts {
        target: Option<String>,
        /// Only those that are online and not registered in ZooKeeper, or the reverse
        #[arg(long)]
        mismatched: bool,
        /// Print only their names
        #[arg(long, conflicts_with = "mismatched")]
        names: bool,
    },
    /// Show, label, configure, revoke or remove a host
    #[command(subcommand)]
    Host(hosts::Command),
    /// Print a token that enrols hosts
    JoinToken(hosts::JoinTokens),
    #[command(flatten)]
    Access(access::Command),
    /// Search, export and verify the audit log
    #[command(subcommand)]
    Audit(audit::Command),
    #[command(flatten)]
    System(system::Command),
    /// Sign, publish and roll out builds of the agent and the scheduler
    #[command(subcommand)]
    Release(releases::Command),
    /// Save all that is in the database to a file, while the scheduler runs
    Backup(backup::Backup),
    /// On a stopped scheduler's machine: bring a backup back into a new data folder, or an empty --database
    Restore(backup::Restore),
    /// Sign in, and remember the scheduler and the session
    Login(login::Login),
    /// End the remembered session
    Logout,
    /// Run the scheduler
    Server(Box<drover_server::Options>),
    /// Run a scheduler and a few real agents on this machine
    Demo(demo::Demo),
    /// On the scheduler's machine: make a user an admin again, and print a token that lasts a day
    Recover {
        /// The scheduler's own options, so that its file of them serves here too.
        #[command(flatten)]
        options: Box<drover_server::Options>,
        #[arg(long, default_value = "admin")]
        user: String,
    },
    /// On a stopped scheduler's machine: move all that is in its SQLite database to an empty --database
    Migrate(Box<drover_server::Options>),
    /// Print the API's contract
    Schema {
        #[arg(value_parser = ["openapi", "graphql"])]
        kind: String,
    },
    /// Print a completion script for your shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// For those that open the database, and so must be of the version that the scheduler has been updated to.
    fn storage(&self) -> Option<&drover_server::Storage> {
        match self {
            Self::Server(options) | Self::Recover { options, .. } | Self::Migrate(options) => {
                Some(&options.storage)
            }
            Self::Backup(backup) => backup.storage(),
            Self::Restore(restore) => Some(&restore.options.storage),
            _ => None,
        }
    }
}

/// Whether everything that a command asked for succeeded.
type Outcome = Result<bool>;

fn main() -> ExitCode {
    let is_server = std::env::args_os().nth(1).is_some_and(|word| word == "server");
    let hand_over = |data| {
        drover_update::launch(
            &drover_server::Storage { data, ..Default::default() }.builds(),
            PROGRAM.version,
            false,
        )
    };
    let cli: Cli = match drover_startup::parse(|data| is_server.then(|| hand_over(data))?) {
        Ok(cli) => cli,
        Err(code) => return code,
    };
    let is_json = cli.json;
    if let Some(storage) = cli.command.storage() {
        let server = if let Command::Server(options) = &cli.command { Some(options) } else { None };
        server.inspect(|options| drover_startup::init_logs(options.common.log));
        if let Some(code) = drover_update::launch(&storage.builds(), PROGRAM.version, server.is_some()) {
            return code;
        }
    }
    drover_server::install_tls_provider();
    match dispatch(cli) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            print::note(&format!("error: {error}"));
            let is_refusal = !matches!(error.kind, ErrorKind::Internal | ErrorKind::Unavailable);
            if is_json {
                print::json(&drover_model::Problem::from(error));
            }
            ExitCode::from(if is_refusal { 2 } else { 1 })
        }
    }
}

fn dispatch(Cli { command, json, reason }: Cli) -> Outcome {
    let client = || Client::configured(json, reason.clone());
    match command {
        Command::Run(command) => command.run(&client()?),
        Command::Call(command) => command.run(&client()?),
        Command::Put(command) => command.run(&client()?),
        Command::Get(command) => command.run(&client()?),
        Command::Upload { file } => files::show_upload(&client()?, &file),
        Command::Module(command) => command.run(client),
        Command::Secret(command) => command.run(&client()?),
        Command::Job(command) => command.run(&client()?),
        Command::Queue(command) => command.run(client),
        Command::Cron(command) => command.run(&client()?),
        Command::Hosts { target, names: true, .. } => hosts::names(&client()?, target),
        Command::Hosts { target, mismatched, .. } => {
            hosts::list(&client()?, target, mismatched.then_some(true))
        }
        Command::Host(command) => command.run(&client()?),
        Command::JoinToken(command) => command.run(&client()?),
        Command::Access(command) => command.run(&client()?),
        Command::Audit(command) => command.run(client, json),
        Command::System(command) => command.run(&client()?),
        Command::Login(command) => command.run(json),
        Command::Logout => login::logout(json),
        Command::Release(command) => command.run(client, json),
        Command::Backup(command) => command.run(client, json),
        Command::Restore(command) => command.run(json),
        Command::Server(options) => match block_on(serve(*options))? {
            Ending::Stop => Ok(true),
            Ending::Restart => Ok(drover_update::restart() == ExitCode::SUCCESS),
        },
        Command::Demo(demo) => in_runtime(demo.run()),
        Command::Recover { options, user } => in_runtime(async move {
            let token = drover_server::recover(&options.storage, &user).await?;
            if json {
                print::json(&serde_json::json!({"token": token}))
            } else {
                print::line(&token)
            }
            Ok(())
        }),
        Command::Migrate(options) => in_runtime(async move {
            let rows = drover_server::migrate(&options.storage).await?;
            match json {
                true => print::json(&serde_json::json!({"rows": rows})),
                false => print::line(&format!(
                    "Moved {rows} rows. Start the scheduler with the same key file and this --database."
                )),
            }
            Ok(())
        }),
        Command::Schema { kind } => {
            if kind == "openapi" {
                print::json(&drover_server::openapi())
            } else {
                print::line(drover_server::graphql_schema().trim())
            }
            Ok(true)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "drover", &mut script);
            print::bytes(&script);
            Ok(true)
        }
    }
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().map_err(|error| Error::internal(error.to_string()))?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome.map_err(|error| Error::internal(format!("{error:#}")))
}

fn in_runtime(work: impl Future<Output = anyhow::Result<()>>) -> Outcome {
    block_on(work).map(|()| true)
}

async fn serve(options: drover_server::Options) -> anyhow::Result<Ending> {
    let token_file = options.storage.folder().join("admin.token");
    let scheduler = Scheduler::start(options, PROGRAM).await?;
    if let Some(link) = &scheduler.sign_in_link {
        print::line(&format!(
            "Sign in once, within a day, at {link}\nThe admin's API token is in {}",
            token_file.display()
        ));
    }
    scheduler.run_until(drover_update::stop_signal()).await
}
