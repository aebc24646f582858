//! Each test runs on SQLite and on PostgreSQL.

use drover_model::Timestamp;
use drover_model::access::Role;
use drover_model::crons::{CronRun, RunState};
use drover_model::jobs::{ExecutionState, JobState};
use drover_model::queues::{QueueSpec, QueueState, StepSpec, StepState};
use drover_model::system::Delivery;

use crate::audit::*;
use crate::clearance::*;
use crate::crons::*;
use crate::deliveries::*;
use crate::executions::*;
use crate::hosts::*;
use crate::jobs::*;
use crate::queues::*;
use crate::tallies::*;
use crate::*;

macro_rules! on_both {
    ($(async fn $name:ident($store:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn test($store: Store) $body

            #[tokio::test]
            async fn sqlite() {
                let folder = tempfile::tempdir().unwrap();
                test(Store::open(&Location::Sqlite(folder.path().join("db"))).await.unwrap()).await;
            }

            #[tokio::test]
            async fn postgres() {
                let server = drover_e2e::Postgres::start();
                test(Store::open(&Location::Postgres(server.url())).await.unwrap()).await;
            }
        }
    )*};
}

fn job(id: &str) -> JobRow {
    JobRow { record: JobRecord { id: id.into(), ..Default::default() }.into(), ..Default::default() }
}

fn ended_job(id: &str, executions: &[ExecutionRow]) -> JobRow {
    let counts = executions.iter().map(|execution| execution.state).collect();
    JobRow { status: JobStatus { state: JobState::Failed, counts, ..Default::default() }, ..job(id) }
}

fn execution(job_id: &str, position: u32, state: ExecutionState) -> ExecutionRow {
    ExecutionRow {
        job_id: job_id.into(),
        position,
        host_id: format!("h{position}"),
        state,
        ..Default::default()
    }
}

on_both! {
    async fn an_earlier_leader_cannot_write(store) {
        let old = store.take_leadership().await.unwrap();
        store.begin_as(old, Some(7)).await.unwrap().commit().await.unwrap();
        let new = store.take_leadership().await.unwrap();
        let write = async |leader, jobs: &[JobRow]| {
            let mut tx = store.begin_as(leader, Some(9)).await?;
            tx.insert_jobs(&[job("first")]).await?;
            tx.insert_jobs(jobs).await?;
            tx.commit().await
        };
        assert!(matches!(write(old, &[]).await, Err(StoreError::Deposed)));
        assert!(matches!(write(new, &[job("first")]).await, Err(StoreError::Database(_))));
        assert_eq!(store.read().await.unwrap().job("first").await.unwrap(), None);
        store.begin_as(new, None).await.unwrap().commit().await.unwrap();
        assert_eq!(store.ready_ms().await.unwrap(), 7);
    }

    async fn a_page_of_a_hosts_jobs_reaches_past_those_of_busier_hosts(store) {
        let jobs: Vec<JobRow> = (0..2500).map(|number| job(&format!("{number:04}"))).collect();
        let on = |number: usize| execution(&jobs[number].record.id, number.is_multiple_of(600).into(), ExecutionState::Failed);
        let mut tx = store.begin().await.unwrap();
        tx.insert_jobs(&jobs).await.unwrap();
        tx.put_executions((0..jobs.len()).map(on).collect()).await.unwrap();
        for (before, limit, wanted) in [(None, 9, "2400 1800 1200 0600 0000"), (None, 3, "2400 1800 1200"), (Some("2201"), 2, "1800 1200")] {
            let filter = JobFilter { host_ids: Some(vec!["h1".into(), "h9".into()]), before_id: before.map(Into::into), ..Default::default() };
            let found = tx.jobs(&filter, limit).await.unwrap();
            assert_eq!(found.iter().map(|job| &*job.record.id).collect::<Vec<_>>().join(" "), wanted);
        }
    }

    async fn documents_change_only_on_commit(store) {
        let role = Role { name: "it's ?".into(), ..Default::default() };
        store.begin().await.unwrap().put(&role).await.unwrap();
        let mut tx = store.begin().await.unwrap();
        assert_eq!(tx.documents::<Role>().await.unwrap(), []);
        tx.put(&role).await.unwrap();
        tx.put(&role).await.unwrap();
        assert_eq!((tx.advance_directory().await.unwrap(), tx.directory_version().await.unwrap()), (0, 1));
        assert_eq!(tx.document::<Role>("\0").await.unwrap(), None);
        assert_eq!(tx.document(&role.name).await.unwrap(), Some(role.clone()));
        tx.delete(&role).await.unwrap();
        assert_eq!(tx.documents::<Role>().await.unwrap(), []);
    }

    async fn a_document_of_another_key_is_ignored(store) {
        let mut tx = store.keyed(b"one").begin().await.unwrap();
        tx.put(&Role::default()).await.unwrap();
        tx.commit().await.unwrap();
        for (key, count) in [(b"one", 1), (b"two", 0)] {
            assert_eq!(store.keyed(key).read().await.unwrap().documents::<Role>().await.unwrap().len(), count);
        }
    }

    async fn a_name_is_taken_until_its_host_is_removed(store) {
        let host = |id: &str, name: &str| HostRecord { id: id.into(), name: name.into(), public_key: id.into(), ..Default::default() };
        let contact = Contact { journal_seq: 5, ..Default::default() };
        let mut tx = store.begin().await.unwrap();
        tx.put_host(&HostRecord { removed_at: Some(Timestamp(1)), ..host("1", "web") }, &contact).await.unwrap();
        tx.put_host(&host("2", "Web"), &Contact::default()).await.unwrap();
        tx.put_contacts(&[("2".into(), contact.clone())]).await.unwrap();
        assert_eq!(tx.delete_forgotten_hosts().await.unwrap(), ["1"]);
        assert_eq!(tx.hosts().await.unwrap(), [(host("2", "Web"), contact.clone())]);
        assert!(tx.put_host(&host("3", "WEB"), &contact).await.is_err());
    }

    async fn output_is_raw_and_only_lost_is_replaced(store) {
        let mut ended = execution("a", 0, ExecutionState::Succeeded);
        ended.output[0] = b"\xc4\xe3\0\xff".to_vec();
        ended.status.streams[0] = StreamSizes { head: 4, tail: 0, total: 4 };
        let mut tx = store.begin().await.unwrap();
        tx.put_executions(vec![ended.clone(), execution("a", 1, ExecutionState::Lost)]).await.unwrap();
        tx.put_executions((0..300).map(|position| execution("a", position, ExecutionState::Failed)).collect()).await.unwrap();
        let mut read = tx.executions("a", ExecutionFilter { limit: Some(2), ..Default::default() }).await.unwrap();
        tx.fill_output(read.iter_mut().collect()).await.unwrap();
        assert_eq!(read, [ended, execution("a", 1, ExecutionState::Failed)]);
        assert_eq!(tx.counts(&[&job("a")], None).await.unwrap()["a"].to_string(), "1 succeeded, 299 failed");
        for width in [1, 300] {
            let job = ended_job("a", &vec![execution("a", 0, ExecutionState::Failed); width]);
            assert_eq!(tx.counts(&[&job], Some(&["h7".into()])).await.unwrap()["a"].to_string(), "1 failed");
        }
    }

    async fn a_tally_counts_some_hosts_until_it_is_out_of_date(store) {
        let host_id = |number: u32| uuid::Uuid::from_u128(u128::from(number.reverse_bits()) << 90).to_string();
        let state = |number: u32| if number.is_multiple_of(4) { ExecutionState::Lost } else { ExecutionState::Succeeded };
        let mut rows: Vec<_> = (0..40).map(|at| ExecutionRow { host_id: host_id(at), ..execution("a", at, state(at)) }).collect();
        let mut tx = store.begin().await.unwrap();
        tx.put_tallies(Tally::of(&rows).into_iter().collect()).await.unwrap();
        let some: Vec<String> = (30..50).map(host_id).collect();
        let count = async |tx: &mut Transaction, rows: &[ExecutionRow], hosts: &[String]| {
            tx.counts(&[&ended_job("a", rows)], Some(hosts)).await.unwrap().get("a").map(ToString::to_string)
        };
        assert_eq!(count(&mut tx, &rows, &some).await.unwrap(), "8 succeeded, 2 lost");
        assert_eq!(count(&mut tx, &rows, &some[10..]).await, None);
        rows[32].state = ExecutionState::Failed;
        tx.put_executions(rows.clone()).await.unwrap();
        assert_eq!(count(&mut tx, &rows, &some).await.unwrap(), "8 succeeded, 1 failed, 1 lost");
        // No job `a` is stored, so its tally goes, and the executions answer.
        tx.prune_summaries("z").await.unwrap();
        rows[32].state = ExecutionState::Lost;
        assert_eq!(count(&mut tx, &rows, &some).await.unwrap(), "8 succeeded, 1 failed, 1 lost");
    }

    async fn jobs_are_counted_once_on_some_hosts(store) {
        let states = [("a", JobState::Succeeded), ("b", JobState::Failed), ("c", JobState::Succeeded), ("d", JobState::Failed)];
        let jobs = states.map(|(id, state)| JobRow { status: JobStatus { state, ..Default::default() }, ..job(id) });
        let on = [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("c", 2), ("d", 2)];
        let mut tx = store.begin().await.unwrap();
        tx.insert_jobs(&jobs).await.unwrap();
        tx.put_executions(on.map(|(id, host)| execution(id, host, ExecutionState::Failed)).into()).await.unwrap();
        let hosts = ["h0".into(), "h1".into()];
        assert_eq!(tx.count_jobs("a".."z", Some(&hosts)).await.unwrap(), [(JobState::Failed, 1), (JobState::Succeeded, 1)]);
        assert_eq!(tx.count_jobs("c".."z", Some(&hosts)).await.unwrap(), [(JobState::Succeeded, 0)]);
    }

    async fn a_wide_queue_is_listed_in_brief_only_while_it_has_ended(store) {
        let reach = Reach { host_ids: (0..99).map(|number| format!("h{number}")).collect(), ..Default::default() };
        let mut queue = QueueRow::default();
        queue.status.clearance = Clearance { reach: vec![reach], ..Default::default() }.into();
        let mut tx = store.begin().await.unwrap();
        tx.insert_queues(&[queue.clone()]).await.unwrap();
        for (state, ended_at, hosts) in [(QueueState::Failed, Some(5), 16), (QueueState::Running, None, 99), (QueueState::Succeeded, Some(6), 16)] {
            (queue.status.state, queue.status.ended_at) = (state, ended_at.map(Timestamp));
            tx.update_queues(&[queue.clone()]).await.unwrap();
            let (listed, is_brief) = tx.queues(None, None, None, 9).await.unwrap().remove(0);
            assert_eq!((listed.status.state, listed.status.clearance.host_ids().len(), is_brief), (state, hosts, hosts < 99));
        }
    }

    async fn jobs_are_listed_by_host_and_pruned_once_ended(store) {
        let mut jobs = [job("a"), job("b"), job("c")];
        let mut tx = store.begin().await.unwrap();
        tx.insert_jobs(&jobs).await.unwrap();
        let pending = ExecutionState::Pending;
        tx.put_executions(vec![execution("a", 1, pending), execution("b", 2, pending), execution("c", 1, pending)]).await.unwrap();
        jobs[0].status = JobStatus { state: JobState::Failed, ended_at: Some(Timestamp(5)), ..Default::default() };
        tx.update_jobs(&jobs[..2]).await.unwrap();
        let on_host = JobFilter { host_ids: Some(vec!["h1".into()]), ..Default::default() };
        assert_eq!(tx.jobs(&on_host, 9).await.unwrap(), [jobs[2].clone(), jobs[0].clone()]);
        assert_eq!(tx.open_jobs().await.unwrap(), jobs[1..]);
        assert_eq!((tx.prune_jobs(Timestamp(5), "z").await.unwrap(), tx.prune_jobs(Timestamp(6), "z").await.unwrap()), (0, 1));
        assert_eq!(tx.jobs_by_id(&["a".into(), "b".into()]).await.unwrap(), [jobs[1].clone()]);
        assert_eq!(tx.executions("a", Default::default()).await.unwrap(), []);
    }

    async fn chained_entries_are_found_by_term_and_time(store) {
        let mut tx = store.begin().await.unwrap();
        tx.record_audit(vec![PendingEntry { entry: "e".into(), mac: vec![1] }; 2]).await.unwrap();
        let arrivals: Vec<i64> = tx.pending_audit(1).await.unwrap().iter().map(|(arrival, _)| *arrival).collect();
        let entries = (1..=2100).map(|seq| {
            let terms = vec![format!("a{}", seq % 2), format!("b{}", seq % 1000), "null".into(), "好".into()];
            (ChainedEntry { seq, id: seq.to_string(), ..Default::default() }, Indexing { at: Timestamp(seq), terms })
        });
        tx.chain_audit(&arrivals, entries.collect()).await.unwrap();
        assert_eq!(tx.pending_audit(9).await.unwrap().len(), 1);
        assert_eq!(tx.audit_seqs(Some(Timestamp(1500)), Some(Timestamp(1600))).await.unwrap(), 1024..=2047);
        tx.prune_audit(1).await.unwrap();
        assert_eq!(tx.chained_ids(&["1", "2"]).await.unwrap(), ["2"]);
        let (all_of, any_of) = (vec!["a1".into(), "好".into(), "null".into()], vec!["b1".into(), "b2".into(), "b3".into()]);
        let search = AuditSearch { seqs: 0..=2002, all_of, any_of, is_newest_first: true };
        assert_eq!(tx.audit(&search, 9).await.unwrap().iter().map(|entry| entry.seq).collect::<Vec<_>>(), [2001, 1003, 1001, 3]);
    }

    async fn a_slot_keeps_its_first_run(store) {
        let key = |seconds, source: &str| ("c".to_owned(), Timestamp(seconds), source.to_owned());
        let run = |job: &str, state| CronRun { job_id: Some(job.into()), state, ..Default::default() };
        let mut tx = store.begin().await.unwrap();
        tx.put_cron_runs([(key(1, ""), run("a", RunState::Running)), (key(1, "h"), run("b", RunState::Running))]).await.unwrap();
        tx.put_cron_runs([(key(1, ""), run("a", RunState::Failed)), (key(1, "h"), run("twin", RunState::Failed))]).await.unwrap();
        let page = tx.cron_runs("c", None, None, 1).await.unwrap();
        assert_eq!(page[0].1, run("b", RunState::Running));
        assert_eq!(tx.cron_runs("c", None, Some(page[0].0.clone()), 9).await.unwrap(), [((1, "".into()), run("a", RunState::Failed))]);
        assert_eq!((tx.prune_cron_runs(Timestamp(1)).await.unwrap(), tx.prune_cron_runs(Timestamp(2)).await.unwrap()), (0, 2));
        let standing = |host: &str, is_kept: bool| ("c".into(), host.into(), is_kept.then(Standing::default));
        tx.put_standings(vec![standing("", true), standing("h", true)]).await.unwrap();
        tx.put_standings(vec![standing("", false)]).await.unwrap();
        assert_eq!(tx.standings().await.unwrap(), [("c".into(), "h".into(), Standing::default())]);
    }

    async fn drafts_join_and_are_pruned_with_their_queue(store) {
        let step = |id: &str| StepSpec { id: id.into(), ..Default::default() };
        let draft = |id: &str, queue_id: &str| DraftRow { queue_id: queue_id.into(), user_id: "u".into(), step: step(id) };
        let mut tx = store.begin().await.unwrap();
        for (id, queue_id, joined) in [("a", "a", vec![]), ("b", "b", vec![]), ("c", "a", vec!["b".into()]), ("d", "d", vec![])] {
            tx.insert_draft(&draft(id, queue_id), &joined).await.unwrap();
        }
        assert_eq!(tx.drafts_of("a").await.unwrap(), ["a", "b", "c"].map(|id| draft(id, "a")));
        let spec = QueueSpec { steps: Some(vec![step("a"), step("b")]), ..Default::default() }.into();
        let mut queue = QueueRow { record: QueueRecord { id: "a".into(), ..Default::default() }.into(), spec, ..Default::default() };
        let failed = StepStatus { state: StepState::Failed, ..Default::default() };
        tx.insert_queues(&[queue.clone()]).await.unwrap();
        tx.put_steps(vec![("a", 1, &failed)]).await.unwrap();
        assert_eq!(tx.steps(&queue).await.unwrap(), [StepStatus::default(), failed]);
        assert_eq!((tx.prune_queues(Timestamp(9), "z").await.unwrap(), tx.draft("d").await.unwrap()), (1, None));
        assert_eq!(tx.open_queues().await.unwrap(), [queue.clone()]);
        (queue.status.state, queue.status.ended_at) = (QueueState::Failed, Some(Timestamp(5)));
        tx.update_queues(&[queue]).await.unwrap();
        assert_eq!(tx.queues(Some(QueueState::Failed), None, Some("b"), 9).await.unwrap().len(), 1);
        assert_eq!(tx.queues(None, Some(&["nobody".into()]), None, 9).await.unwrap(), []);
        assert_eq!((tx.prune_queues(Timestamp(9), "z").await.unwrap(), tx.draft("c").await.unwrap()), (1, None));
    }

    async fn a_delivery_is_due_from_its_time(store) {
        let delivery = Delivery { id: "d".into(), next_attempt_at: Some(Timestamp(5)), ..Default::default() };
        let row = DeliveryRow { webhook_id: "w".into(), delivery, payload: "{}".into() };
        let mut tx = store.begin().await.unwrap();
        tx.put_deliveries(vec![row.clone()]).await.unwrap();
        assert_eq!(tx.due_deliveries("w", Timestamp(4), 9).await.unwrap(), []);
        assert_eq!(tx.due_deliveries("w", Timestamp(5), 9).await.unwrap(), [row]);
        tx.prune_deliveries("").await.unwrap();
        assert_eq!(tx.deliveries("w", None, 9).await.unwrap(), []);
    }
}
