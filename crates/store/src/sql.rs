//! A query that is written once and runs on either database. Placeholders are `?`.

use std::fmt::Write;
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Column, Decode, Postgres, Row as _, Sqlite, Type, TypeInfo};

use crate::database::Connection;
use crate::{Reader, Result, StoreError};

/// PostgreSQL wants to know the type of a NULL too.
#[derive(Clone)]
pub enum Value {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

macro_rules! values_from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(Some(value.into()))
            }
        }

        impl From<Option<$source>> for Value {
            fn from(value: Option<$source>) -> Self {
                Self::$variant(value.map(Into::into))
            }
        }
    )*};
}

values_from! {
    i64 => Integer,
    u32 => Integer,
    String => Text,
    &String => Text,
    &str => Text,
    Vec<u8> => Bytes,
    &[u8] => Bytes,
}

pub fn json(value: &impl Serialize) -> Value {
    serde_json::to_string(value).expect("stored types have text keys").into()
}

pub struct Query {
    text: String,
    values: Vec<Value>,
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::sql::Value::from($value)),*] };
}

macro_rules! query {
    ($text:expr $(, $value:expr)* $(,)?) => { $crate::sql::Query::new($text, $crate::sql::values![$($value),*]) };
}

pub(crate) use {query, values};

impl Query {
    pub fn new(text: impl Into<String>, values: Vec<Value>) -> Self {
        Self { text: text.into(), values }
    }

    pub fn then(mut self, more: Self) -> Self {
        self.text = self.text + " " + &more.text;
        self.values.extend(more.values);
        self
    }

    /// Adds `AND condition`, if there is a value for its placeholder.
    pub fn and(self, condition: &str, value: Option<impl Into<Value>>) -> Self {
        match value {
            Some(value) => self.then(Self::new(format!("AND {condition}"), vec![value.into()])),
            None => self,
        }
    }

    fn numbered(text: &str) -> String {
        let mut pieces = text.split('?');
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.zip(1..).fold(first, |mut text, (piece, number)| {
            let _ = write!(text, "${number}{piece}");
            text
        })
    }
}

/// PostgreSQL refuses NUL in text. No stored key has one, so a search for it rightly finds nothing.
fn without_nul(text: String) -> String {
    if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }
}

/// A database that has failed over may never close the connections to its old address.
pub(crate) async fn in_time<T>(is_local: bool, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    const LIMIT: Duration = Duration::from_secs(30);
    let late = |_| Err(std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer").into());
    Ok(if is_local { work.await } else { tokio::time::timeout(LIMIT, work).await.unwrap_or_else(late) }?)
}

/// Runs `$finish` with the bound query and the connection, typed for whichever database this is.
macro_rules! on_either {
    ($reader:expr, $query:expr, |$bound:ident, $connection:ident, $row:ident| $finish:expr) => {{
        let Query { text, values } = $query;
        // SQLite would take a missing value for NULL.
        debug_assert_eq!(text.matches('?').count(), values.len(), "{text}");
        macro_rules! arm {
            ($database:ident, $text:expr, $held:expr) => {{
                let $bound = values.into_iter().fold(
                    sqlx::query::<$database>(AssertSqlSafe($text)),
                    |query, value| match value {
                        Value::Integer(integer) => query.bind(integer),
                        Value::Text(text) => query.bind(text.map(without_nul)),
                        Value::Bytes(bytes) => query.bind(bytes),
                    },
                );
                let ($connection, $row) = (&mut **$held, Row::$database);
                $finish
            }};
        }
        match &mut $reader.connection {
            Connection::Sqlite(held) => arm!(Sqlite, text, held),
            Connection::SqliteTransaction(held) => arm!(Sqlite, text, &mut held.connection()),
            Connection::Postgres(held) => arm!(Postgres, Query::numbered(&text), held),
            Connection::PostgresOwn(held) => arm!(Postgres, Query::numbered(&text), held),
            Connection::PostgresTransaction(held) => arm!(Postgres, Query::numbered(&text), held),
        }
    }};
}

impl Reader {
    pub(crate) fn is_sqlite(&self) -> bool {
        matches!(self.connection, Connection::Sqlite(_) | Connection::SqliteTransaction(_))
    }

    /// A condition that `column` is in the JSON array of texts that its one placeholder takes.
    pub(crate) fn is_among(&self, column: &str) -> String {
        let items = if self.is_sqlite() {
            "SELECT value FROM json_each(?)"
        } else {
            "SELECT json_array_elements_text(?::json)"
        };
        format!("{column} IN ({items})")
    }

    /// Returns how many rows it changed.
    pub(crate) async fn execute(&mut self, query: Query) -> Result<u64> {
        self.flush().await?;
        self.execute_now(query).await
    }

    /// A trip to SQLite's thread costs more than a small write, so those go together with what comes next.
    /// sqlx stops at the first of them that fails.
    pub(crate) fn hold(&mut self, query: Query) {
        self.held = Some(match self.held.take() {
            Some(held) => held.then(query!(";")).then(query),
            None => query,
        });
    }

    pub(crate) async fn flush(&mut self) -> Result<()> {
        if let Some(held) = self.held.take() {
            self.execute_now(held).await?;
        }
        Ok(())
    }

    async fn execute_now(&mut self, query: Query) -> Result<u64> {
        let is_local = self.is_sqlite();
        Ok(on_either!(self, query, |bound, connection, _row| in_time(is_local, bound.execute(connection))
            .await?
            .rows_affected()))
    }

    async fn rows(&mut self, query: Query) -> Result<Vec<Row>> {
        self.flush().await?;
        let is_local = self.is_sqlite();
        Ok(on_either!(self, query, |bound, connection, row| in_time(is_local, bound.fetch_all(connection))
            .await?
            .into_iter()
            .map(row)
            .collect()))
    }

    pub(crate) async fn all<T>(&mut self, query: Query, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.rows(query).await?.iter().map(read).collect()
    }

    pub(crate) async fn first<T>(
        &mut self,
        query: Query,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.rows(query).await?.first().map(read).transpose()
    }

    pub(crate) async fn one<T>(&mut self, query: Query, read: impl Fn(&Row) -> Result<T>) -> Result<T> {
        self.first(query, read).await?.ok_or(sqlx::Error::RowNotFound.into())
    }

    /// Runs `before VALUES (…), (…) after` over the rows, many at a time.
    pub(crate) async fn for_rows(&mut self, before: &str, rows: Vec<Vec<Value>>, after: &str) -> Result<()> {
        let Some(width) = rows.first().map(Vec::len) else { return Ok(()) };
        let row = format!("({})", vec!["?"; width].join(","));
        let (is_small, mut rows) = (rows.len() <= 3, rows.into_iter());
        while rows.len() > 0 {
            // Few distinct sizes keep the prepared statements few.
            let count = [256, 16].into_iter().find(|size| rows.len() >= *size).unwrap_or(rows.len());
            let text = format!("{before} VALUES {} {after}", vec![row.as_str(); count].join(","));
            let values = rows.by_ref().take(count).flatten().collect();
            let query = Query::new(text, values);
            if self.is_sqlite() && is_small {
                self.hold(query);
            } else {
                self.execute(query).await?;
            }
        }
        Ok(())
    }
}

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub fn get<'r, T>(&'r self, column: usize) -> Result<T>
    where
        T: Decode<'r, Sqlite> + Type<Sqlite> + Decode<'r, Postgres> + Type<Postgres>,
    {
        Ok(match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }?)
    }

    /// Every column as it is stored.
    pub fn values(&self) -> Result<Vec<Value>> {
        let kinds: Vec<&str> = match self {
            Self::Sqlite(row) => row.columns().iter().map(|column| column.type_info().name()).collect(),
            Self::Postgres(row) => row.columns().iter().map(|column| column.type_info().name()).collect(),
        };
        let value = |(column, kind): (usize, &str)| {
            Ok(match kind {
                "INTEGER" | "INT8" => Value::Integer(self.get(column)?),
                "BLOB" | "BYTEA" => Value::Bytes(self.get(column)?),
                _ => Value::Text(self.get(column)?),
            })
        };
        kinds.into_iter().enumerate().map(value).collect()
    }

    /// SQLite lets anyone who edits its file store text that is not UTF-8.
    pub fn lossy_text(&self, column: usize) -> Result<String> {
        Ok(match self {
            Self::Sqlite(row) => String::from_utf8_lossy(row.try_get_unchecked(column)?).into_owned(),
            Self::Postgres(row) => row.try_get(column)?,
        })
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        serde_json::from_str(self.get(column)?).map_err(|error| StoreError::Record(error.to_string()))
    }

    pub fn word<T: FromStr<Err = drover_model::Error>>(&self, column: usize) -> Result<T> {
        self.get::<&str>(column)?
            .parse()
            .map_err(|error: drover_model::Error| StoreError::Record(error.message))
    }
}
