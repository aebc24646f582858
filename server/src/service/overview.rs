//! Many hosts, jobs or executions in one answer, limited to what the caller can see.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use drover_model::access::Permission;
use drover_model::jobs::{ExecutionState, JobState};
use drover_model::overview::{
    Activity, ActivityHour, GROUP_OUTPUT_BYTES, GROUPS_WITH_OUTPUT, GetActivity, GetHostIndex, GetOutcomes,
    HostIndex, OutcomeGroup, Outcomes,
};
use drover_model::target::Target;
use drover_model::{Result, Timestamp};
use drover_store::executions::{ExecutionFilter, ExecutionRow};

use super::job_views;
use crate::app::App;
use crate::caller::Caller;
use crate::keys::sha256;
use crate::{ids_below, now};

const MAX_TERMS: usize = 1000;
/// The facts that many hosts share.
const COMMON_FACTS: [&str; 5] = ["os", "arch", "distribution", "user", "zone"];
const HOUR_MS: i64 = 3600 * 1000;
/// So that 50 large outputs are never in memory together.
const OUTPUTS_AT_ONCE: usize = 8;

pub async fn host_index(
    app: App,
    caller: Caller,
    GetHostIndex { target, runnable, brief }: GetHostIndex,
) -> Result<HostIndex> {
    caller.require_somewhere(Permission::View)?;
    let (target, fleet) = (Target::typed(target.as_deref().unwrap_or("*"))?, app.fleet.read());
    let (mut index, mut terms) = (HostIndex::default(), BTreeSet::new());
    for host in fleet.after("").filter(|host| caller.rights.sees(host.candidate())).filter(|host| {
        if runnable == Some(true) { host.gets_work_for(&target) } else { target.matches(host.candidate()) }
    }) {
        let record = &host.record;
        index.total += 1;
        index.revoked += u32::from(record.revoked);
        index.offline += u32::from(!record.revoked && host.link.is_none());
        index.conflicts.extend(record.conflict.as_ref().map(|_| record.name.clone()));
        if brief == Some(true) {
            continue;
        }
        index.names.push(record.name.clone());
        if terms.len() < MAX_TERMS {
            terms.extend(record.labels.iter().map(|(key, value)| ("", key, value)));
            terms.extend(
                COMMON_FACTS
                    .iter()
                    .filter_map(|name| host.contact.facts.get_key_value(*name))
                    .map(|(key, value)| ("fact.", key, value)),
            );
        }
    }
    // A host chooses its own facts, and must not get an operator into a target by one.
    let is_word = |value: &str| value.chars().all(|c| c.is_alphanumeric() || "._-/:@+".contains(c));
    index.terms = terms
        .iter()
        .filter(|(.., value)| is_word(value))
        .take(MAX_TERMS)
        .map(|(kind, key, value)| format!("{kind}{key}={value}"))
        .collect();
    Ok(index)
}

pub async fn activity(app: App, caller: Caller, _: GetActivity) -> Result<Activity> {
    caller.require_somewhere(Permission::View)?;
    let visible = app.fleet.read().visible_ids(&caller.rights, None);
    let visible = visible.map(|ids| (sha256(ids.concat()), ids));
    let (mut reader, mut hours, this_hour) = (app.store.read().await?, Vec::new(), now().0 / HOUR_MS);
    for start in (this_hour - 23..=this_hour).map(|hour| Timestamp(hour * HOUR_MS)) {
        let (mut hour, ids) = (
            ActivityHour { start, ..ActivityHour::default() },
            [start, Timestamp(start.0 + HOUR_MS)].map(ids_below),
        );
        let mut counts = reader.count_jobs(&ids[0]..&ids[1], None).await?;
        if let Some((digest, visible)) = visible.as_ref().filter(|_| !counts.is_empty()) {
            // No job of the hour starts or ends without a change in the counts of them all.
            let key = format!("{start} {counts:?} {digest}");
            counts = match app.guards.hours.get(&key) {
                Some(known) => known,
                None => reader.count_jobs(&ids[0]..&ids[1], Some(visible)).await?,
            };
            app.guards.hours.put(key, counts.clone());
        }
        for (state, count) in counts {
            *match state {
                JobState::Succeeded => &mut hour.succeeded,
                JobState::Failed => &mut hour.failed,
                JobState::Cancelled => &mut hour.cancelled,
                _ => &mut hour.open,
            } += count;
        }
        hours.push(hour);
    }
    Ok(Activity { hours })
}

fn rank(state: ExecutionState) -> u8 {
    match state {
        ExecutionState::Failed | ExecutionState::TimedOut | ExecutionState::Lost => 0,
        ExecutionState::Unreachable | ExecutionState::Cancelled | ExecutionState::Skipped => 1,
        ExecutionState::Succeeded => 2,
        ExecutionState::Running => 3,
        ExecutionState::Pending => 4,
    }
}

/// Each group with the first of its executions, if the caller may read that.
fn group(
    rows: &[ExecutionRow],
    may_read: impl Fn(&ExecutionRow) -> bool,
) -> Vec<(OutcomeGroup, Option<ExecutionRow>)> {
    let (mut groups, mut places) = (Vec::<(OutcomeGroup, _)>::new(), HashMap::new());
    for row in rows {
        let (status, is_readable) = (&row.status, may_read(row));
        // Output with no digest is like no other.
        let alone = (row.kept_bytes() > 0 && status.output_digest.is_none()).then_some(row.position);
        let output =
            is_readable.then(|| (&status.output_digest, status.streams.map(|sizes| sizes.total), alone));
        let place =
            *places.entry((row.state, status.exit_code, &status.error, output)).or_insert(groups.len());
        if place == groups.len() {
            let group = OutcomeGroup {
                state: row.state,
                exit_code: status.exit_code,
                error: status.error.clone(),
                readable: is_readable,
                ..OutcomeGroup::default()
            };
            groups.push((group, is_readable.then(|| row.clone())));
        }
        let (group, _) = &mut groups[place];
        group.hosts.push(row.host.clone());
        group.duration_ms = group.duration_ms.max(status.duration_ms);
    }
    groups.sort_by_key(|(group, _)| (rank(group.state), Reverse(group.hosts.len())));
    groups
}

/// The end of the text, from the start of a line.
fn end_of(text: &str) -> &str {
    let end = &text[text.ceil_char_boundary(text.len().saturating_sub(GROUP_OUTPUT_BYTES))..];
    end.split_once('\n')
        .filter(|(_, rest)| end.len() < text.len() && !rest.is_empty())
        .map_or(end, |(_, rest)| rest)
}

pub async fn outcomes(app: App, caller: Caller, GetOutcomes { id }: GetOutcomes) -> Result<Outcomes> {
    let job = job_views::find(&app, &caller, &id).await?;
    let visible = app.fleet.read().visible_ids(&caller.rights, None);
    let mut reader = app.store.read().await?;
    let rows = reader
        .executions(&id, ExecutionFilter { host_ids: visible.as_deref(), ..Default::default() })
        .await?;
    let (groups, samples): (Vec<_>, Vec<_>) =
        group(&rows, |row| job_views::may_read(&app, &caller, &job, row)).into_iter().unzip();
    let mut outcomes = Outcomes { groups };
    let (usual, mut shows_output) = (outcomes.usual(), false);
    let shown =
        samples.into_iter().enumerate().filter(|(at, _)| *at < GROUPS_WITH_OUTPUT || Some(*at) == usual);
    let mut shown: Vec<(usize, ExecutionRow)> =
        shown.filter_map(|(at, sample)| Some((at, sample?))).collect();
    for some in shown.chunks_mut(OUTPUTS_AT_ONCE) {
        reader.fill_output(some.iter_mut().map(|(_, row)| row).collect()).await?;
        for (at, row) in some {
            let (output, streams, group) =
                (std::mem::take(&mut row.output), row.status.streams, &mut outcomes.groups[*at]);
            let texts =
                [0, 1].map(|stream| job_views::text(&output[stream], streams[stream], row.status.code_page));
            group.truncated = texts.iter().any(|text| text.len() > GROUP_OUTPUT_BYTES)
                || streams.iter().any(|sizes| sizes.dropped() > 0);
            [group.stdout, group.stderr] = texts.each_ref().map(|text| Some(end_of(text).into()));
            shows_output |= row.kept_bytes() > 0;
        }
    }
    drop(reader);
    if shows_output {
        job_views::record_reading(&app, &caller, &job).await?;
    }
    Ok(outcomes)
}
