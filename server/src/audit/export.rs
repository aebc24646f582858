//! Exports, as JSON Lines or CSV, and the seal that ends one that its chain cannot prove.

use drover_model::audit::{AuditEntry, AuditFilter, ExportFormat};
use drover_model::{Error, Result, Timestamp};
use ring::digest;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;

use super::search::{self, Search};
use super::verify::Walk;
use crate::app::App;

const COLUMNS: [&str; 15] = [
    "seq",
    "at",
    "actor",
    "action",
    "outcome",
    "host",
    "job_id",
    "reason",
    "interface",
    "address",
    "token",
    "details",
    "id",
    "hash",
    "signature",
];
const SEAL_ACTION: &str = "export.seal";

/// What the scheduler vouches for: these bytes are all that matched this filter.
#[derive(Serialize, Deserialize)]
pub struct Statement {
    pub sha256: String,
    pub entries: u64,
    pub filter: AuditFilter,
    /// Whether the exporter's grants left out other hosts.
    pub limited_to_hosts: bool,
    pub log_reached_seq: i64,
    pub exported_by: String,
    pub exported_at: Timestamp,
}

impl Statement {
    pub fn text(&self) -> String {
        format!("drover audit export {}", serde_json::to_value(self).expect("plain data"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Seal {
    #[serde(rename = "seal")]
    pub statement: Statement,
    pub signature: String,
}

impl Seal {
    fn to_line(&self, format: ExportFormat) -> String {
        let seal = serde_json::to_string(self).expect("plain data");
        let cell = |column: &str| match column {
            "action" => SEAL_ACTION.to_owned(),
            "details" => seal.clone(),
            _ => String::new(),
        };
        if format == ExportFormat::Csv { csv_rows([COLUMNS.map(cell)]) } else { format!("{seal}\n") }
    }

    pub fn from_line(line: &[u8]) -> Option<Self> {
        if line.starts_with(br#"{"seal""#) {
            return serde_json::from_slice(line).ok();
        }
        let line = Some(line).filter(|line| line.starts_with(format!(",,,{SEAL_ACTION},").as_bytes()))?;
        let row =
            csv::ReaderBuilder::new().has_headers(false).from_reader(line).into_records().next()?.ok()?;
        serde_json::from_str(row.get(COLUMNS.iter().position(|column| *column == "details")?)?).ok()
    }
}

/// A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
fn as_text(cell: String) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        || cell.starts_with(['\t', '\r', '\n']);
    if is_formula { format!("'{cell}") } else { cell }
}

fn csv_rows(rows: impl IntoIterator<Item = [String; COLUMNS.len()]>) -> String {
    let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    rows.into_iter().for_each(|row| writer.write_record(row.map(as_text)).expect("writing to memory"));
    String::from_utf8(writer.into_inner().expect("writing to memory")).expect("the cells are text")
}

fn cells(entry: AuditEntry) -> [String; COLUMNS.len()] {
    let AuditEntry {
        seq,
        id,
        at,
        actor,
        token,
        address,
        interface,
        action,
        outcome,
        reason,
        host,
        job_id,
        details,
        hash,
        signature,
    } = entry;
    let [host, job_id, reason, address, token, signature] =
        [host, job_id, reason, address, token, signature].map(Option::unwrap_or_default);
    [
        seq.to_string(),
        at.to_string(),
        actor,
        action,
        outcome,
        host,
        job_id,
        reason,
        interface.to_string(),
        address,
        token,
        details.to_string(),
        id,
        hash,
        signature,
    ]
}

/// Sends the export in pieces. `statement` comes with its digest and count still to be filled in.
///
/// A sealed export reads and verifies the whole chain instead of asking the index. Otherwise someone who
/// can write to the database could have the scheduler sign an edited or incomplete answer.
pub async fn write(
    app: &App,
    wanted: Search,
    format: ExportFormat,
    mut statement: Statement,
    out: &Sender<Result<String>>,
) -> Result<()> {
    let is_whole = format == ExportFormat::Jsonl
        && statement.filter == AuditFilter::default()
        && !statement.limited_to_hosts;
    let mut walk = Walk::new(app, None).await?;
    statement.log_reached_seq = walk.head_seq;
    let mut content = digest::Context::new(&digest::SHA256);
    // The mark at the start tells spreadsheets that this is UTF-8.
    let mut piece = if format == ExportFormat::Csv {
        format!("\u{feff}{}", csv_rows([COLUMNS.map(String::from)]))
    } else {
        String::new()
    };
    while let Some(rows) = walk.next(app).await? {
        if is_whole {
            piece.extend(rows.iter().map(|row| search::line(row) + "\n"));
        } else if walk.has_fault() {
            break;
        } else {
            let (rows, entries): (Vec<_>, Vec<_>) = wanted.select(rows)?.into_iter().unzip();
            statement.entries += rows.len() as u64;
            match format {
                ExportFormat::Jsonl => piece.extend(rows.iter().map(|row| search::line(row) + "\n")),
                ExportFormat::Csv => piece += &csv_rows(entries.into_iter().map(cells)),
            }
            content.update(piece.as_bytes());
        }
        if out.is_closed() || (!piece.is_empty() && out.send(Ok(std::mem::take(&mut piece))).await.is_err()) {
            return Ok(());
        }
    }
    if is_whole {
        return Ok(());
    }
    if let Some(problem) = walk.report().problem {
        return Err(Error::conflict(format!("the export cannot be signed, because {problem}")));
    }
    statement.sha256 = hex::encode(content.finish());
    let signature = hex::encode(app.keys.audit_signer.sign(statement.text().as_bytes()));
    let _ = out.send(Ok(Seal { statement, signature }.to_line(format))).await;
    Ok(())
}
