//! The versions of the directory, and what a copy of it in memory must read to follow them.

use crate::database::Touched;
use crate::documents::Document;
use crate::sql::{json, query};
use crate::{Reader, Result, Transaction};

/// A copy that is further behind reads everything.
const LOGGED_VERSIONS: i64 = 1000;

pub struct News<'a> {
    reader: &'a mut Reader,
    /// `None` is all documents.
    touched: Option<Touched>,
}

impl News<'_> {
    pub fn has<D: Document>(&self) -> bool {
        self.touched.as_ref().is_none_or(|touched| touched.iter().any(|(table, _)| table == D::TABLE))
    }

    /// The ids to forget, and then the documents to add.
    pub async fn of<D: Document>(&mut self) -> Result<(Vec<String>, Vec<D>)> {
        let Some(touched) = &self.touched else { return Ok((Vec::new(), self.reader.documents().await?)) };
        let ids: Vec<String> =
            touched.iter().filter(|(table, _)| table == D::TABLE).map(|(_, id)| id.clone()).collect();
        if ids.is_empty() {
            return Ok(Default::default());
        }
        let condition = query!(format!("WHERE {}", self.reader.is_among("id")), json(&ids));
        Ok((ids, self.reader.genuine(condition).await?))
    }

    /// For the kinds that are few, and so are read whole.
    pub fn reader(&mut self) -> &mut Reader {
        self.reader
    }
}

impl Reader {
    pub async fn directory_version(&mut self) -> Result<i64> {
        self.one(query!("SELECT version FROM directory"), |row| row.get(0)).await
    }

    pub fn everything(&mut self) -> News<'_> {
        News { reader: self, touched: None }
    }

    /// Everything, unless each version after `from` has been logged.
    pub async fn news_between(&mut self, from: i64, to: i64) -> Result<News<'_>> {
        let select =
            query!("SELECT touched FROM directory_changes WHERE version > ? AND version <= ?", from, to);
        let logged: Vec<Touched> = self.all(select, |row| row.json(0)).await?;
        Ok(News { reader: self, touched: (logged.len() as i64 == to - from).then(|| logged.concat()) })
    }
}

impl Transaction {
    /// Locks the directory against other changes, and returns the version that it had.
    pub async fn advance_directory(&mut self) -> Result<i64> {
        self.one(query!("UPDATE directory SET version = version + 1 RETURNING version - 1"), |row| row.get(0))
            .await
    }

    /// What it has put or deleted, which is logged as the change to this version.
    pub async fn log_news(&mut self, version: i64) -> Result<News<'_>> {
        let touched = self.1.clone();
        let log = "INSERT INTO directory_changes VALUES (?, ?) ON CONFLICT (version) DO UPDATE SET touched = excluded.touched";
        self.execute(query!(log, version, json(&touched))).await?;
        self.execute(query!("DELETE FROM directory_changes WHERE version <= ?", version - LOGGED_VERSIONS))
            .await?;
        Ok(News { reader: self, touched: Some(touched) })
    }
}
