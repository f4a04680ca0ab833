//! Timelines, which the leader and a worker each know a part of, and undo.

use std::fs;

use coppice_client::Paging;
use coppice_proto::{
    Code,
    api::{
        self, BranchSandbox, CreateSnapshot, ExitReason, StepState, TimelineOptions, UpdateSandbox,
    },
    cluster::{
        BranchReply, BranchRequest, KeepSnapshotRequest, ListStepsRequest, PendingStep,
        PendingSteps, Snapshot, State, Step, StepEnd, StepPage, Undo, UndoRequest, UpdateRequest,
        lifetime_change::Seconds,
    },
    disks::{ChangeCount, DiffFilter, OpenRequest, Subject},
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;
use crate::limits::Limits;

fn running(number: u64) -> Step {
    Step { number, command: format!("cm{number}"), ..Step::default() }
}

fn ended(number: u64) -> Step {
    let end = StepEnd { at_unix_ms: 5, reason: "exited".into(), code: Some(0), signal: None };
    Step { end: Some(end), ..running(number) }
}

fn saved(number: u64) -> Step {
    let (before, after) = (format!("sn{}", number - 1), format!("sn{number}"));
    Step { before: Some(before), after: Some(after), ..ended(number) }
}

async fn worker_has(harness: &Harness, steps: &[(Step, bool)]) {
    let pending = |(step, saving)| PendingStep { step: Some(step), saving };
    let items = steps.iter().cloned().map(pending).collect();
    harness.worker.expect::<()>("ListPendingSteps").await.reply(PendingSteps { items });
}

async fn leader_has(harness: &Harness, items: Vec<Step>, next: Option<&str>) -> ListStepsRequest {
    let page = StepPage { items, next_cursor: next.map(Into::into) };
    harness.scheduler.expect("ListSteps").await.reply(page).1
}

async fn page(harness: &Harness, limit: u32, cursor: Option<&str>) -> api::Page<api::Step> {
    let paging = Paging { limit: Some(limit), cursor: cursor.map(Into::into) };
    harness.client.timeline_page("web", &TimelineOptions::default(), paging).await.unwrap()
}

fn states(page: &api::Page<api::Step>) -> Vec<(u64, StepState)> {
    page.items.iter().map(|step| (step.number, step.state)).collect()
}

#[tokio::test]
async fn the_workers_steps_are_merged_with_the_leaders() {
    use StepState::{Running, Saved, Saving, Unsaved};
    let harness = Harness::new().await;
    let (page, _) = join!(page(&harness, 10, None), async {
        // Step 2 is committed between the two calls, and the leader has seen only the start of 3.
        let pending = [(ended(2), true), (ended(3), true), (ended(5), false), (running(6), false)];
        worker_has(&harness, &pending).await;
        let begun = Step { before: Some("sn2".into()), ..running(3) };
        leader_has(&harness, vec![saved(1), saved(2), begun], None).await
    });
    assert_eq!(states(&page), [(1, Saved), (2, Saved), (3, Saving), (5, Unsaved), (6, Running)]);
    let third = &page.items[2];
    assert_eq!((third.before.as_deref(), third.reason), (Some("sn2"), Some(ExitReason::Exited)));
    assert!(!page.partial && page.next_cursor.is_none());
}

#[tokio::test]
async fn pages_neither_skip_nor_repeat_a_pending_step() {
    let harness = Harness::new().await;
    let pending = [2, 6, 7, 8].map(|number| (ended(number), true));
    for (cursor, committed, leaders_next, numbers, next) in [
        (None, vec![1, 3], Some("4"), vec![1, 2], Some("3")),
        (Some("3"), vec![3, 4], Some("5"), vec![3, 4], Some("5")),
        (Some("5"), vec![5], None, vec![5, 6], Some("7")),
        (Some("7"), vec![], None, vec![7, 8], None),
    ] {
        let (page, request) = join!(page(&harness, 2, cursor), async {
            worker_has(&harness, &pending).await;
            leader_has(&harness, committed.into_iter().map(saved).collect(), leaders_next).await
        });
        assert_eq!((&*request.sandbox, request.cursor.as_deref()), (ID, cursor));
        assert_eq!(Vec::from_iter(page.items.iter().map(|step| step.number)), numbers);
        assert_eq!(page.next_cursor.as_deref(), next);
    }
}

#[tokio::test]
async fn either_node_alone_gives_a_partial_list() {
    let harness = Harness::new().await;
    let silent_worker = async || {
        harness.worker.expect::<()>("ListPendingSteps").await.refuse(Code::WorkerUnreachable, "");
    };
    let (listed, _) = join!(page(&harness, 10, None), async {
        silent_worker().await;
        leader_has(&harness, vec![saved(1)], None).await
    });
    assert_eq!((states(&listed), listed.partial), (vec![(1, StepState::Saved)], true));

    harness.scheduler.crash();
    let pending = [(ended(2), false)];
    let (listed, ()) = join!(page(&harness, 10, None), worker_has(&harness, &pending));
    assert_eq!((states(&listed), listed.partial), (vec![(2, StepState::Unsaved)], true));
    let (neither, ()) = join!(harness.client.timeline(ID), silent_worker());
    assert_eq!(neither.unwrap_err().status(), Some(503));
}

#[tokio::test]
async fn a_suspended_sandbox_is_listed_without_being_woken() {
    let harness = Harness::new().await;
    let (listed, _) = join!(page(&harness, 10, None), async {
        harness.worker.expect::<()>("ListPendingSteps").await.refuse(Code::StaleEpoch, "gone");
        harness
            .scheduler
            .expect::<()>("GetSandbox")
            .await
            .reply(harness.route(State::Suspended, 2));
        leader_has(&harness, vec![saved(1)], None).await
    });
    assert_eq!((states(&listed), listed.partial), (vec![(1, StepState::Saved)], false));
}

#[tokio::test]
async fn a_count_that_fails_leaves_the_other_steps_counted() {
    let harness = Harness::new().await;
    let options = TimelineOptions::default().files_changed(true);
    let (steps, _) = join!(harness.client.timeline_with(ID, &options), async {
        worker_has(&harness, &[]).await;
        leader_has(&harness, vec![saved(1), saved(2), ended(3)], None).await;
        for _ in 0..2 {
            let open = harness.scheduler.expect::<OpenRequest>("Open").await;
            if open.request.subject == Some(Subject::snapshot("sn2")) {
                assert_eq!(open.request.from, Some(Subject::snapshot("sn1")));
                open.reply(harness.opened());
            } else {
                open.refuse(Code::NotFound, "it has expired");
            }
        }
        harness.worker.expect::<DiffFilter>("CountChanges").await.reply(ChangeCount { files: 4 })
    });
    let counts = Vec::from_iter(steps.unwrap().iter().map(|step| step.files_changed));
    assert_eq!(counts, [None, Some(4), None]);
}

#[tokio::test]
async fn a_count_that_hangs_does_not_hold_the_list_up() {
    let harness = Harness::with_limits(Limits { count_timeout: SHORT, ..Limits::DEFAULT }).await;
    let options = TimelineOptions::default().files_changed(true);
    let paging = Paging { limit: Some(1000), cursor: None };
    let (page, request) = join!(harness.client.timeline_page(ID, &options, paging), async {
        worker_has(&harness, &[]).await;
        leader_has(&harness, vec![saved(1)], None).await
    });
    assert_eq!((page.unwrap().items[0].files_changed, request.limit), (None, 100));
}

#[tokio::test]
async fn an_undo_that_is_retried_takes_effect_once_and_is_audited() {
    let harness = Harness::new().await;
    let (sandbox, ()) = join!(harness.client.undo("web", 2), async {
        let first = harness.scheduler.expect::<UndoRequest>("Undo").await;
        let key = first.call.idempotency.clone();
        first.cut();
        let mut route = harness.route(State::Running, 2);
        let undo = Undo { snapshot: "sn9".into(), steps: 2, at_unix_ms: 1 };
        route.sandbox.as_mut().unwrap().last_undo = Some(undo);
        let (call, request) = harness.scheduler.expect::<UndoRequest>("Undo").await.reply(route);
        assert!(key.is_some() && call.idempotency == key && request.steps == 2);
    });
    assert_eq!(sandbox.unwrap().last_undo.unwrap().snapshot, "sn9");
    let record = fs::read_to_string(harness.audit_log()).unwrap();
    let record: Value = serde_json::from_str(&record).unwrap();
    let fields = json!([record["action"], record["target"], record["affected"]]);
    assert_eq!(fields, json!(["undo", "web", ["sn9"]]));
}

#[tokio::test]
async fn bad_input_never_reaches_the_leader() {
    let harness = Harness::new().await;
    for body in [r#"{"steps": 0}"#, r#"{"steps": 1001}"#, r#"{"steps": -1}"#, r#"{"step": 1}"#] {
        let error = error_of(harness.request("POST /v1/sandboxes/web/undo").body(body)).await;
        assert_contains(&error, "400 invalid_request", "`step");
    }
    for (name, value) in [("cursor", "x"), ("limit", "0"), ("files_changed", "yes")] {
        let request = harness.request(&format!("GET /v1/sandboxes/web/timeline?{name}={value}"));
        assert_contains(&error_of(request).await, "400 invalid_request", name);
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_timeline_is_turned_on_and_a_step_is_kept_and_branched_from() {
    let harness = Harness::new().await;
    let (client, scheduler) = (&harness.client, &harness.scheduler);
    let patch = UpdateSandbox::default().timeline(20).history_s(None);
    let (_, (_, update)) = join!(client.update_sandbox(ID, &patch), async {
        let route = harness.route(State::Running, 2);
        scheduler.expect::<UpdateRequest>("UpdateSandbox").await.reply(route)
    });
    let lifetime = update.lifetime.unwrap();
    assert_eq!(lifetime.timeline, Some(Seconds { value: Some(20) }));
    assert_eq!(lifetime.history_s, Some(Seconds { value: None }));

    let named = CreateSnapshot::default().name("good");
    let (_, (_, keep)) = join!(client.keep_snapshot("sn1", &named), async {
        scheduler.expect::<KeepSnapshotRequest>("KeepSnapshot").await.reply(Snapshot::default())
    });
    assert_eq!((&*keep.snapshot, keep.name.as_deref()), ("sn1", Some("good")));

    let from_step = BranchSandbox::default().snapshot("sn1");
    let (_, (_, branch)) = join!(client.branch(ID, &from_step), async {
        scheduler.expect::<BranchRequest>("Branch").await.reply(BranchReply::default())
    });
    assert_eq!(branch.snapshot.as_deref(), Some("sn1"));
}
