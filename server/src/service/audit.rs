//! Reading, exporting and verifying the audit log.

use std::collections::BTreeSet;

use drover_model::access::Permission;
use drover_model::audit::{
    AuditEntry, AuditKey, Checkpoint, ExportAudit, GetAuditKey, GetCheckpoint, ListAudit, Verification,
    VerifyAudit,
};
use drover_model::{Error, Page, Result, page_size};
use serde_json::json;

use super::gate::{Feed, feed};
use crate::app::App;
use crate::audit::export::{self, Statement};
use crate::audit::search::{PermittedHosts, Search};
use crate::audit::{public_key_pem, verify_database};
use crate::caller::Caller;

/// `None` is every entry.
fn permitted_hosts(app: &App, caller: &Caller) -> Result<Option<PermittedHosts>> {
    caller.require_somewhere(Permission::Audit)?;
    if caller.rights.has_everywhere(Permission::Audit) {
        return Ok(None);
    }
    let fleet = app.fleet.read();
    let (permitted, others): (Vec<_>, Vec<_>) =
        fleet.by_id.values().partition(|host| caller.rights.audits(host.candidate()));
    // Entries go by name, so a name that another host has also had stays closed.
    let closed: BTreeSet<&str> = others.iter().map(|host| host.candidate().name).collect();
    let mut names = PermittedHosts::new();
    for host in permitted.iter().filter(|host| !closed.contains(host.candidate().name)) {
        let since = names.entry(host.candidate().name.into()).or_insert(host.record.enrolled_at);
        *since = host.record.enrolled_at.min(*since);
    }
    Ok(Some(names))
}

pub async fn list(app: App, caller: Caller, operation: ListAudit) -> Result<Page<AuditEntry>> {
    let (hosts, size) = (permitted_hosts(&app, &caller)?, page_size(operation.limit)?);
    let cursor = operation
        .cursor
        .as_deref()
        .map(str::parse)
        .transpose()
        .map_err(|_| Error::invalid("that is not a cursor of this list"))?;
    app.audit.try_catch_up(&app).await;
    let mut search =
        Search::new(&app, &operation.filter(), hosts, operation.after_seq.is_none(), cursor).await?;
    Ok(Page::cut(search.next(&app, size + 1).await?.into_iter().map(|(_, entry)| entry), size, |entry| {
        entry.seq.to_string()
    }))
}

pub async fn export(app: App, caller: Caller, operation: ExportAudit) -> Result<Feed<String>> {
    let (hosts, filter, format) =
        (permitted_hosts(&app, &caller)?, operation.filter(), operation.format.unwrap_or_default());
    let limited_to_hosts = hosts.is_some();
    let search = Search::new(&app, &filter, hosts, false, None).await?;
    app.record(caller.did(&operation).details(json!({"filter": filter, "format": format}))).await?;
    app.audit.catch_up(&app).await?;
    let (exported_by, exported_at) = (caller.name, crate::now());
    let statement = Statement {
        sha256: String::new(),
        entries: 0,
        filter,
        limited_to_hosts,
        log_reached_seq: 0,
        exported_by,
        exported_at,
    };
    Ok(feed(|out| async move { export::write(&app, search, format, statement, &out).await }))
}

pub async fn key(app: App, caller: Caller, _: GetAuditKey) -> Result<AuditKey> {
    caller.require_somewhere(Permission::Audit)?;
    Ok(AuditKey { public_key: public_key_pem(&app.keys) })
}

pub async fn checkpoint(app: App, caller: Caller, _: GetCheckpoint) -> Result<Checkpoint> {
    caller.require(Permission::Audit)?;
    app.audit.catch_up(&app).await?;
    Ok(app.audit.checkpoint().await)
}

pub async fn verify(app: App, caller: Caller, operation: VerifyAudit) -> Result<Verification> {
    caller.require(Permission::Audit)?;
    app.audit.catch_up(&app).await?;
    let verification =
        verify_database(&app, operation.input.as_ref().and_then(|input| input.checkpoint.as_ref())).await?;
    app.record(
        caller
            .did(&operation)
            .outcome(if verification.ok { "ok" } else { "failed" })
            .details(json!(verification)),
    )
    .await?;
    Ok(verification)
}
