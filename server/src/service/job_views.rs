//! Reading jobs and executions, limited to the hosts that the caller can see.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use drover_model::access::Permission;
use drover_model::jobs::{
    Counts, DEFAULT_TIMEOUT_S, Execution, GetJob, Job, ListExecutions, ListJobs, SHELL, gap_marker,
};
use drover_model::rights::Kind;
use drover_model::{Error, ErrorKind, Page, Result, page_size};
use drover_store::Reader;
use drover_store::executions::{ExecutionFilter, ExecutionRow, StreamSizes};
use drover_store::jobs::{JobFilter, JobRow};
use drover_store::tallies::WIDE_FROM_HOSTS;
use serde_json::json;

use crate::app::App;
use crate::caller::Caller;
use crate::code_page::decode;
use crate::events::{EndedJob, Ending};
use crate::keys::sha256;

const MAX_WAIT_S: u32 = 3600;
const PAGE_OUTPUT_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub struct Wait(Duration);

impl Wait {
    pub fn new(seconds: Option<u32>) -> Result<Self> {
        match seconds.unwrap_or_default() {
            seconds @ 0..=MAX_WAIT_S => Ok(Self(Duration::from_secs(seconds.into()))),
            _ => Err(Error::invalid(format!("`wait` is at most {MAX_WAIT_S} seconds"))),
        }
    }

    pub fn is_none(self) -> bool {
        self.0.is_zero()
    }

    pub async fn for_ending(self, mut ending: Ending<'_>) -> Option<EndedJob> {
        if self.is_none() { None } else { tokio::time::timeout(self.0, ending.happened()).await.ok()? }
    }
}

/// Waits, and shows the job with the rights that the caller has by then.
pub async fn at_end(
    app: &App,
    caller: &Caller,
    id: &str,
    wait: Wait,
    ending: Ending<'_>,
    is_brief: bool,
) -> Result<Job> {
    let ended = wait.for_ending(ending).await.filter(|_| !is_brief);
    let caller = &caller.refreshed(&app.directory())?;
    let is_readable = |(job, executions): &&(JobRow, Vec<ExecutionRow>)| {
        executions.iter().map(ExecutionRow::kept_bytes).sum::<u64>() <= PAGE_OUTPUT_BYTES
            && caller.is_user(&job.record.owner.user_id)
            && executions.iter().all(|execution| may_read(app, caller, job, execution))
    };
    let Some((job, executions)) = ended.as_deref().filter(is_readable) else {
        return view(app, caller, id, is_brief).await;
    };
    let items = executions.iter().cloned().map(|row| describe_execution(job, row)).collect();
    Ok(Job { executions: Some(Page { items, next: None }), ..describe(job, job.status.counts.clone()) })
}

/// An error in showing work that was started. It must not read, or be logged, as a refusal to start it.
pub fn after_start(noun: &str, id: &str, error: Error) -> Error {
    let message = format!("{noun} {id} was started, but it cannot be shown: {error}");
    match error.kind {
        ErrorKind::Unauthenticated | ErrorKind::Forbidden | ErrorKind::NotFound => {
            Error::unauthenticated(message)
        }
        kind => Error { kind, message },
    }
}

fn no_such_job() -> Error {
    Error::not_found("there is no such job")
}

/// A job on at least one host that the caller can see.
pub async fn find(app: &App, caller: &Caller, id: &str) -> Result<JobRow> {
    caller.require_somewhere(Permission::View)?;
    let visible = app.fleet.read().visible_ids(&caller.rights, None);
    let mut reader = app.store.read().await?;
    if let Some(visible) = visible
        && reader.jobs_on(&[id], &visible).await?.is_empty()
    {
        return Err(no_such_job());
    }
    reader.job(id).await?.ok_or_else(no_such_job)
}

/// A job with all of its executions, for a caller who may read every one.
pub async fn whole(app: &App, caller: &Caller, id: &str) -> Result<(JobRow, Vec<ExecutionRow>)> {
    let job = find(app, caller, id).await?;
    let executions = app.store.read().await?.executions(id, ExecutionFilter::default()).await?;
    if executions.iter().all(|execution| may_read(app, caller, &job, execution)) {
        return Ok((job, executions));
    }
    Err(Error::forbidden("the job includes hosts, or a module, that you may not see"))
}

/// Whether the caller may see the execution's output.
pub fn may_read(app: &App, caller: &Caller, job: &JobRow, execution: &ExecutionRow) -> bool {
    let kind = job.record.kind();
    caller.rights.reads_everywhere(kind)
        || app
            .fleet
            .read()
            .by_id
            .get(&execution.host_id)
            .is_some_and(|host| caller.rights.reads(host.candidate(), kind))
}

/// Records that someone reads the output of another's job. The entry that started a job covers its owner.
pub async fn record_reading(app: &App, caller: &Caller, job: &JobRow) -> Result<()> {
    let key = format!("{} {}", caller.identity()?.1.token.id, job.record.id);
    if !caller.is_user(&job.record.owner.user_id) && !app.guards.was_read_lately(&key) {
        app.record(
            caller.entry("output.read").job(&job.record.id).details(json!({"owner": job.record.owner.name})),
        )
        .await?;
        app.guards.note_read(key);
    }
    Ok(())
}

/// The states of each job on these hosts, or on all. A job that is on none of them is left out.
async fn count(
    app: &App,
    reader: &mut Reader,
    rows: &[JobRow],
    visible: Option<&[String]>,
) -> Result<HashMap<String, Counts>> {
    let hosts = LazyLock::new(|| sha256(visible.unwrap_or_default().concat()));
    // Once a job has ended, only a late result changes it, and that changes its own counts too.
    let key = |JobRow { record, status, .. }: &JobRow| {
        (status.state.is_final() && status.counts.total() >= WIDE_FROM_HOSTS)
            .then(|| format!("{} {} {}", record.id, status.counts, *hosts))
    };
    let known = |row: &JobRow| match visible {
        None => row.status.state.is_final().then(|| row.status.counts.clone()),
        Some(_) => app.guards.counts.get(&key(row)?),
    };
    let (mut counts, mut unknown) = (HashMap::new(), Vec::new());
    for row in rows {
        match known(row) {
            Some(known) => _ = counts.insert(row.record.id.clone(), known),
            None => unknown.push(row),
        }
    }
    counts.extend(reader.counts(&unknown, visible).await?);
    for (row, key) in unknown.into_iter().filter_map(|row| Some((row, key(row)?))) {
        app.guards.counts.put(key, counts.get(&row.record.id).cloned().unwrap_or_default());
    }
    counts.retain(|_, counts| visible.is_none() || counts.total() > 0);
    Ok(counts)
}

/// The ids of the jobs whose commands the caller may not read, because their grants name other modules or queues.
async fn unreadable(app: &App, caller: &Caller, reader: &mut Reader, rows: &[JobRow]) -> Result<Vec<String>> {
    let mut by_kind: HashMap<_, Vec<&str>> = HashMap::new();
    let kinds = rows.iter().map(|row| (row.record.kind(), &*row.record.id));
    for (kind, id) in
        kinds.filter(|(kind, _)| caller.rights.limits_kinds() && !caller.rights.reads_everywhere(*kind))
    {
        by_kind.entry((kind.module, kind.queue)).or_default().push(id);
    }
    let mut unreadable = Vec::new();
    for ((module, queue), ids) in by_kind {
        let host_ids = app.fleet.read().ids_where(|host| caller.rights.reads(host, Kind { module, queue }));
        let readable = reader.jobs_on(&ids, &host_ids).await?;
        unreadable.extend(ids.into_iter().map(String::from).filter(|id| !readable.contains(id)));
    }
    Ok(unreadable)
}

/// Leaves out the jobs that are on no host that the caller can see.
async fn summarise(app: &App, caller: &Caller, reader: &mut Reader, rows: &[JobRow]) -> Result<Vec<Job>> {
    let visible = app.fleet.read().visible_ids(&caller.rights, None);
    let mut counted = count(app, reader, rows, visible.as_deref()).await?;
    let unreadable = unreadable(app, caller, reader, rows).await?;
    let mut jobs = Vec::new();
    for row in rows {
        let Some(counts) = counted.remove(&row.record.id) else { continue };
        let mut job = describe(row, counts);
        if job.total < row.status.counts.total() {
            // These may name the other hosts.
            (job.target, job.note) = (None, None);
        }
        if unreadable.contains(&job.id) {
            (job.summary, job.params) = (String::new(), None);
        }
        jobs.push(Job { params: caller.shown(job.params), ..job });
    }
    Ok(jobs)
}

fn describe(JobRow { record, status, params }: &JobRow, counts: Counts) -> Job {
    let spec = record.spec.clone();
    Job {
        id: record.id.clone(),
        state: status.state,
        target: Some(spec.target),
        module: spec.module,
        summary: record.summary.clone(),
        params: Some((**params).clone()),
        timeout_s: spec.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S),
        deliver_within_s: spec.deliver_within_s,
        run_as: spec.run_as,
        batch: spec.batch,
        batch_wait_s: spec.batch_wait_s,
        max_failures: spec.max_failures,
        secrets: spec.secrets,
        module_versions: record.module_versions.iter().cloned().collect(),
        reason: spec.reason,
        owner: record.owner.name.clone(),
        note: status.note.clone(),
        retry_of: record.retry_of.clone(),
        queue_id: record.step.as_ref().map(|link| link.queue_id.clone()),
        step: record.step.as_ref().map(|link| link.step.clone()),
        cron_id: record.firing.as_ref().map(|firing| firing.cron_id.clone()),
        scheduled_at: record.firing.as_ref().map(|firing| firing.scheduled_at),
        approval: status.approval.clone(),
        created_at: record.created_at,
        ended_at: status.ended_at,
        total: counts.total(),
        counts,
        executions: None,
    }
}

pub async fn list(
    app: App,
    caller: Caller,
    ListJobs { state, owner, host, cursor, limit }: ListJobs,
) -> Result<Page<Job>> {
    caller.require_somewhere(Permission::View)?;
    let size = page_size(limit)?;
    let host_ids = app.fleet.read().visible_ids(&caller.rights, host.as_deref());
    let filter =
        JobFilter { state, owner: owner.map(|name| name.to_lowercase()), host_ids, before_id: cursor };
    let mut reader = app.store.read().await?;
    let Page { items, next } =
        Page::cut(reader.jobs(&filter, size + 1).await?, size, |row| row.record.id.clone());
    let jobs = summarise(&app, &caller, &mut reader, &items).await?;
    Ok(Page { items: jobs, next }.map(|job| Job { params: None, ..job }))
}

/// Those of the jobs that the caller can see, in one query.
pub async fn several(app: &App, caller: &Caller, ids: &[String]) -> Result<Vec<Job>> {
    let mut reader = app.store.read().await?;
    let rows = reader.jobs_by_id(ids).await?;
    summarise(app, caller, &mut reader, &rows).await
}

pub async fn get(app: App, caller: Caller, GetJob { id, wait, brief }: GetJob) -> Result<Job> {
    after_waiting(&app, &caller, &id, Wait::new(wait)?, brief.unwrap_or_default()).await
}

pub async fn after_waiting(app: &App, caller: &Caller, id: &str, wait: Wait, is_brief: bool) -> Result<Job> {
    let ending = app.events.ending_of(id);
    if wait.is_none() || find(app, caller, id).await?.status.state.is_final() {
        return view(app, caller, id, is_brief).await;
    }
    at_end(app, caller, id, wait, ending, is_brief).await
}

pub async fn view(app: &App, caller: &Caller, id: &str, is_brief: bool) -> Result<Job> {
    caller.require_somewhere(Permission::View)?;
    let mut reader = app.store.read().await?;
    let row = reader.job(id).await?.ok_or_else(no_such_job)?;
    let job = summarise(app, caller, &mut reader, std::slice::from_ref(&row))
        .await?
        .pop()
        .ok_or_else(no_such_job)?;
    if is_brief {
        return Ok(Job { params: None, ..job });
    }
    Ok(Job { executions: Some(page(app, caller, reader, &row, ListExecutions::default()).await?), ..job })
}

pub async fn executions(app: App, caller: Caller, operation: ListExecutions) -> Result<Page<Execution>> {
    let job = find(&app, &caller, &operation.id).await?;
    page(&app, &caller, app.store.read().await?, &job, operation).await
}

async fn page(
    app: &App,
    caller: &Caller,
    mut reader: Reader,
    job: &JobRow,
    wanted: ListExecutions,
) -> Result<Page<Execution>> {
    let mut size = page_size(wanted.limit)?;
    let after = wanted
        .cursor
        .map(|cursor| cursor.parse::<u32>())
        .transpose()
        .map_err(|_| Error::invalid("that is not a cursor of this list"))?;
    let visible = app.fleet.read().visible_ids(&caller.rights, None);
    let from_position = after.map(|position| position.saturating_add(1));
    let filter = ExecutionFilter {
        state: wanted.state,
        host_ids: visible.as_deref(),
        from_position,
        limit: Some(size + 1),
    };
    let rows = reader.executions(&job.record.id, filter).await?;
    let is_shown = |row: &ExecutionRow| {
        wanted.brief != Some(true) && row.kept_bytes() > 0 && may_read(app, caller, job, row)
    };
    let mut bytes = 0;
    let past_budget = rows.iter().position(|row| {
        bytes += if is_shown(row) { row.kept_bytes() } else { 0 };
        bytes > PAGE_OUTPUT_BYTES
    });
    size = size.min(past_budget.unwrap_or(size).max(1));
    let mut page = Page::cut(rows, size, |row| row.position.to_string());
    let shown: Vec<&mut ExecutionRow> = page.items.iter_mut().filter(|row| is_shown(row)).collect();
    let shows_output = !shown.is_empty();
    reader.fill_output(shown).await?;
    drop(reader);
    if shows_output {
        record_reading(app, caller, job).await?;
    }
    Ok(page.map(|row| describe_execution(job, row)))
}

pub fn text(kept: &[u8], sizes: StreamSizes, code_page: Option<u16>) -> String {
    match kept.split_at_checked(sizes.head as usize).filter(|_| sizes.dropped() > 0 && !kept.is_empty()) {
        Some((head, tail)) => {
            [decode(head, code_page), gap_marker(sizes.dropped()), decode(tail, code_page)].concat()
        }
        None => decode(kept, code_page),
    }
}

fn describe_execution(job: &JobRow, row: ExecutionRow) -> Execution {
    let id = row.id();
    let ExecutionRow { job_id, host_id, host, state, status, output, .. } = row;
    let [stdout, stderr] = status.streams;
    let dropped_bytes = stdout.dropped() + stderr.dropped();
    let texts = [0, 1].map(|stream| text(&output[stream], status.streams[stream], status.code_page));
    let is_structured = job.record.spec.module != SHELL
        && stdout.dropped() == 0
        && matches!(output[0].trim_ascii_start().first(), Some(b'{' | b'['));
    let result = is_structured.then(|| serde_json::from_str(&texts[0]).ok()).flatten();
    let [stdout_text, stderr_text] = texts;
    Execution {
        result,
        code_page: status.code_page,
        module_version: status.module_version,
        id,
        job_id,
        host,
        host_id,
        state,
        exit_code: status.exit_code,
        error: status.error,
        user: status.user,
        stdout: stdout_text,
        stderr: stderr_text,
        stdout_bytes: stdout.total,
        stderr_bytes: stderr.total,
        truncated: dropped_bytes > 0,
        dropped_bytes,
        started_at: status.started_at,
        ended_at: status.ended_at,
        duration_ms: status.duration_ms,
    }
}
