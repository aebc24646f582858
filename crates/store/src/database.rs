//! Opening the database, and the connections that queries run on.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_startup::Reserve;
use ring::hmac;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::pool::{PoolConnection, PoolOptions};
use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection, SqliteJournalMode, SqliteSynchronous};
use sqlx::{ConnectOptions, PgPool, Postgres, SqlSafeStr, Sqlite, SqlitePool};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::sql::{Query, in_time, query};
use crate::{Result, StoreError};

macro_rules! migration {
    ($number:literal, $name:literal) => {
        (
            $name,
            [
                include_str!(concat!("../../../migrations/sqlite/", $number, "_", $name, ".sql")),
                include_str!(concat!("../../../migrations/postgres/", $number, "_", $name, ".sql")),
            ],
        )
    };
}

const ACQUIRE_TIME: Duration = Duration::from_secs(10);
/// Inserts of each number of rows are different statements.
const CACHED_STATEMENTS: usize = 256;

/// Each has a name and its text for SQLite and for PostgreSQL. Never edit one that was released.
/// A build works on a database with later ones than it knows, so each must suit the release before it. One
/// that breaks still older builds has a name that ends in `_needs_N`, and those that lack number N refuse it.
/// A build on trial must not apply such a one unless the database has number N already, or it could not be rolled back.
const MIGRATIONS: [(&str, [&str; 2]); 3] =
    [migration!("0001", "initial"), migration!("0002", "cluster"), migration!("0003", "summaries")];

#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(String),
}

#[derive(Clone)]
pub struct Store(Pools, Arc<hmac::Key>, Option<Arc<Reserve>>);

#[derive(Clone)]
enum Pools {
    /// The writer is in no pool, which would wake its thread once more after each commit. `None` once closed.
    Sqlite {
        writer: Arc<Mutex<Option<SqliteConnection>>>,
        options: Arc<SqliteConnectOptions>,
        readers: SqlitePool,
    },
    Postgres(PgPool),
}

/// A connection. Every read is a method of it, and sees all that was committed before the read.
pub struct Reader {
    pub(crate) connection: Connection,
    pub(crate) key: Arc<hmac::Key>,
    /// Writes of this transaction that have yet to be sent.
    pub(crate) held: Option<Query>,
}

pub(crate) enum Connection {
    Sqlite(PoolConnection<Sqlite>),
    Postgres(PoolConnection<Postgres>),
    /// Outside the pool.
    PostgresOwn(Box<PgConnection>),
    SqliteTransaction(SqliteTransaction),
    PostgresTransaction(sqlx::Transaction<'static, Postgres>),
}

/// Every write is a method of this. Dropped without `commit`, it changes nothing.
pub struct Transaction(Reader, pub(crate) Touched);

/// The table and id of each document that a transaction has put or deleted.
pub(crate) type Touched = Vec<(String, String)>;

fn migrator(dialect: usize) -> Migrator {
    let migrations = MIGRATIONS.iter().zip(1..).map(|((name, texts), version)| {
        Migration::new(version, (*name).into(), MigrationType::Simple, texts[dialect].into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    migrator.set_ignore_missing(true);
    migrator
}

impl Store {
    /// Creates the tables, or brings them up to date.
    pub async fn open(location: &Location) -> Result<Self> {
        let store = Self(Self::connect(location).await?, hmac::Key::new(hmac::HMAC_SHA256, &[]).into(), None);
        let names: Vec<String> = store
            .read()
            .await?
            .all(query!("SELECT description FROM _sqlx_migrations"), |row| row.get(0))
            .await?;
        let needed = names.iter().filter_map(|name| name.rsplit_once("_needs_")?.1.parse().ok()).max();
        if needed > Some(MIGRATIONS.len()) { Err(StoreError::TooNew) } else { Ok(store) }
    }

    /// For what rewrites or copies every table, and would leave out all that a later version has added.
    pub async fn require_known(&self) -> Result<()> {
        let applied: i64 =
            self.read().await?.one(query!("SELECT count(*) FROM _sqlx_migrations"), |row| row.get(0)).await?;
        if applied as usize > MIGRATIONS.len() { Err(StoreError::TooNew) } else { Ok(()) }
    }

    /// Writes the database as it stands to a new file, if it is SQLite. Writers do not wait for it.
    pub async fn copy_file(&self, path: &Path) -> Result<bool> {
        let Pools::Sqlite { options, .. } = &self.0 else { return Ok(false) };
        let mut own = options.connect().await?;
        sqlx::query("VACUUM INTO ?").bind(path.to_string_lossy()).execute(&mut own).await?;
        Ok(true)
    }

    /// Moves SQLite's log into its file, so that no commit has to. Writers do not wait for it.
    pub async fn checkpoint(&self) -> Result<()> {
        let Pools::Sqlite { readers, .. } = &self.0 else { return Ok(()) };
        Ok(sqlx::query("PRAGMA wal_checkpoint(PASSIVE)").execute(readers).await.map(drop)?)
    }

    /// The same database, with its documents signed and checked by this secret.
    pub fn keyed(&self, secret: &[u8]) -> Self {
        Self(self.0.clone(), hmac::Key::new(hmac::HMAC_SHA256, secret).into(), self.2.clone())
    }

    /// For SQLite: its transactions draw on this when the disk is full.
    pub fn with_reserve(self, reserve: Reserve) -> Self {
        Self(self.0, self.1, Some(reserve.into()))
    }

    /// Whether little but the reserve is left. Of PostgreSQL's disk nothing is known.
    pub fn lacks_room(&self) -> bool {
        self.2.as_ref().is_some_and(|reserve| reserve.room() < reserve.size + reserve.size / 2)
    }

    async fn connect(location: &Location) -> Result<Pools> {
        match location {
            Location::Sqlite(path) => {
                let options = SqliteConnectOptions::new()
                    .filename(path)
                    .create_if_missing(true)
                    .journal_mode(SqliteJournalMode::Wal)
                    .synchronous(SqliteSynchronous::Full)
                    .pragma("journal_size_limit", "67108864")
                    // Or each insert of many rows would write what undoes it to a temporary file.
                    .pragma("temp_store", "memory")
                    .statement_cache_capacity(CACHED_STATEMENTS)
                    .row_buffer_size(1024)
                    .disable_statement_logging();
                // SQLite has one writer at a time, and a queue in the process is fairer than its busy loop.
                // It checkpoints by itself only if `checkpoint` falls behind. Its cache holds a job on 10,000 hosts.
                let own = options.clone().pragma("wal_autocheckpoint", "4000").pragma("cache_size", "-6144");
                let mut writer = own.connect().await?;
                migrator(0).run_direct(None, &mut writer, false).await.map_err(StoreError::Migration)?;
                let readers = PoolOptions::new().max_connections(4).acquire_timeout(ACQUIRE_TIME);
                let readers = readers.test_before_acquire(false).max_lifetime(None);
                Ok(Pools::Sqlite {
                    writer: Arc::new(Some(writer).into()),
                    options: own.into(),
                    readers: readers.connect_lazy_with(options.pragma("query_only", "on")),
                })
            }
            Location::Postgres(url) => {
                let options = url
                    .parse::<PgConnectOptions>()?
                    .statement_cache_capacity(CACHED_STATEMENTS)
                    .disable_statement_logging();
                // A pool would retry until its timeout, and then hide the cause.
                let mut first = options.connect().await?;
                migrator(1).run_direct(None, &mut first, false).await.map_err(StoreError::Migration)?;
                let pool = PoolOptions::new()
                    .max_connections(16)
                    .acquire_timeout(ACQUIRE_TIME)
                    .after_connect(|connection, _| {
                        // A frozen scheduler must not hold its locks for ever.
                        // And compiling a query, on a table that has no statistics yet, takes far longer than running it.
                        let limit = sqlx::query("SELECT set_config('idle_in_transaction_session_timeout', '10s', FALSE), set_config('jit', 'off', FALSE)");
                        Box::pin(async move { limit.execute(connection).await.map(drop) })
                    });
                Ok(Pools::Postgres(pool.connect_with(options).await?))
            }
        }
    }

    pub async fn read(&self) -> Result<Reader> {
        let connection = match &self.0 {
            Pools::Sqlite { readers, .. } => Connection::Sqlite(readers.acquire().await?),
            Pools::Postgres(pool) => Connection::Postgres(pool.acquire().await?),
        };
        Ok(Reader { connection, key: self.1.clone(), held: None })
    }

    /// A connection that waits for no pool, and whose session ends when it is dropped. `None` on SQLite.
    pub(crate) async fn own_connection(&self) -> Result<Option<Reader>> {
        let Pools::Postgres(pool) = &self.0 else { return Ok(None) };
        let connection = Connection::PostgresOwn(pool.connect_options().connect().await?.into());
        Ok(Some(Reader { connection, key: self.1.clone(), held: None }))
    }

    /// Its reads all see the database as it stood at the first. It must not write.
    pub async fn snapshot(&self) -> Result<Transaction> {
        match &self.0 {
            Pools::Sqlite { readers, .. } => Ok(self.begin_on(Box::new(readers.acquire().await?), "BEGIN")),
            Pools::Postgres(pool) => {
                Ok(self.begun(pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?))
            }
        }
    }

    /// Waits for its connections to end. SQLite then leaves its file whole, with no log beside it.
    pub async fn close(&self) {
        match &self.0 {
            Pools::Sqlite { writer, readers, .. } => {
                readers.close().await;
                if let Some(writer) = writer.lock().await.take() {
                    let _ = sqlx::Connection::close(writer).await;
                }
            }
            Pools::Postgres(pool) => pool.close().await,
        }
    }

    pub async fn begin(&self) -> Result<Transaction> {
        match &self.0 {
            Pools::Sqlite { writer, .. } => {
                let turn = tokio::time::timeout(ACQUIRE_TIME, writer.clone().lock_owned()).await;
                let writer =
                    OwnedMutexGuard::try_map(turn.or(Err(sqlx::Error::PoolTimedOut))?, Option::as_mut);
                let transaction =
                    self.begin_on(Box::new(writer.or(Err(sqlx::Error::PoolClosed))?), "BEGIN IMMEDIATE");
                self.2.iter().for_each(|reserve| reserve.set_aside_all_but(reserve.size / 32));
                Ok(transaction)
            }
            Pools::Postgres(pool) => Ok(self.begun(in_time(false, pool.begin()).await?)),
        }
    }

    fn begin_on(&self, connection: HeldConnection, statement: &str) -> Transaction {
        let connection = Connection::SqliteTransaction(SqliteTransaction(Some(connection)));
        Transaction(Reader { connection, key: self.1.clone(), held: Some(query!(statement)) }, Vec::new())
    }

    fn begun(&self, transaction: sqlx::Transaction<'static, Postgres>) -> Transaction {
        let connection = Connection::PostgresTransaction(transaction);
        Transaction(Reader { connection, key: self.1.clone(), held: None }, Vec::new())
    }
}

impl Transaction {
    /// Returns once the changes are on disk.
    pub async fn commit(mut self) -> Result<()> {
        if self.is_sqlite() {
            self.hold(query!("COMMIT"));
        }
        self.flush().await?;
        match self.0.connection {
            Connection::SqliteTransaction(mut transaction) => drop(transaction.0.take()),
            Connection::PostgresTransaction(transaction) => in_time(false, transaction.commit()).await?,
            _ => unreachable!("only `begin` makes a transaction"),
        }
        Ok(())
    }
}

/// Unlike sqlx's own, it leaves `BEGIN` and `COMMIT` to travel with the writes, in one trip to SQLite's thread.
/// The connection is taken out at the commit.
pub(crate) struct SqliteTransaction(Option<HeldConnection>);

type HeldConnection = Box<dyn DerefMut<Target = SqliteConnection> + Send + Sync>;

impl Drop for SqliteTransaction {
    fn drop(&mut self) {
        if let Some(mut connection) = self.0.take() {
            // It fails if nothing had been sent, or if SQLite has rolled back by itself.
            tokio::spawn(async move { sqlx::query("ROLLBACK").execute(&mut **connection).await });
        }
    }
}

impl SqliteTransaction {
    pub(crate) fn connection(&mut self) -> &mut SqliteConnection {
        self.0.as_mut().expect("it has not been committed")
    }
}

impl Deref for Transaction {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Reader {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_database_of_each_earlier_version_opens_with_its_rows() {
        for applied in 1..MIGRATIONS.len() {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("db");
            let mut old =
                SqliteConnectOptions::new().filename(&path).create_if_missing(true).connect().await.unwrap();
            Migrator::with_migrations(migrator(0).iter().take(applied).cloned().collect())
                .run(&mut old)
                .await
                .unwrap();
            let (record, status) =
                (crate::queues::QueueRecord::default(), crate::queues::QueueStatus::default());
            let insert = sqlx::query("INSERT INTO queues VALUES ('', 'failed', NULL, 1, ?, ?, '{}')");
            let insert = insert
                .bind(serde_json::json!(status).to_string())
                .bind(serde_json::json!(record).to_string());
            insert.execute(&mut old).await.unwrap();
            sqlx::Connection::close(old).await.unwrap();
            let mut reader = Store::open(&Location::Sqlite(path)).await.unwrap().read().await.unwrap();
            assert_eq!(reader.queues(None, None, None, 9).await.unwrap(), [Default::default()]);
        }
    }

    #[tokio::test]
    async fn a_newer_database_opens_unless_a_migration_says_otherwise() {
        let folder = tempfile::tempdir().unwrap();
        let (location, known) = (Location::Sqlite(folder.path().join("db")), MIGRATIONS.len() as i64);
        let store = Store::open(&location).await.unwrap();
        for (step, name, opens) in [
            (1, "more".into(), true),
            (2, format!("less_needs_{known}"), true),
            (3, format!("least_needs_{}", known + 1), false),
        ] {
            let mut transaction = store.begin().await.unwrap();
            let insert = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (?, ?, TRUE, x'00', 0)";
            transaction.execute(query!(insert, known + step, name)).await.unwrap();
            transaction.commit().await.unwrap();
            assert_eq!(Store::open(&location).await.is_ok(), opens);
            assert!(store.require_known().await.is_err());
        }
    }
}
