//! The edges of the routes that read stored disks, compare them, and undo steps.

use anyhow::{Context, Result};
use coppice_client::{
    Code, Paging, Source,
    api::{
        BranchSandbox, CreateSnapshot, DiffChange, DiffOptions, GuestPath, SandboxState, Step,
        StepState, TimelineOptions, UpdateSandbox,
    },
};
use coppice_tests::{Guest, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    odd_names_stay_exact_and_a_paged_diff_holds_still,
    a_deleted_sandbox_is_read_until_its_history_is_dropped,
    a_sandbox_from_e2b_gets_a_timeline_by_an_update.full(),
    requests_that_race_an_undo_wait_or_say_that_history_changed.full(),
}

/// Waits until the timeline has this many steps and all are saved.
async fn saved_steps(guest: &Guest, count: usize) -> Result<Vec<Step>> {
    eventually("the steps to be saved", async || {
        let steps = guest.api().timeline(guest).await?;
        let all_saved = steps.iter().all(|step| step.state == StepState::Saved);
        Ok((steps.len() == count && all_saved).then_some(steps))
    })
    .await
}

async fn odd_names_stay_exact_and_a_paged_diff_holds_still(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.sh(r"mkdir /odd; cd /odd; echo 0 >$'\e[2J\n'; echo 1 >$'\xfe'; echo 2 >$'\xff'").await?;
    let options = DiffOptions::default().path("/odd");
    let first = api.diff_page(&guest, &options, Paging { limit: Some(2), cursor: None }).await?;
    guest.write("/odd/later", b"").await?;
    let rest = Paging { limit: None, cursor: Some(first.next_cursor.context("it has one page")?) };
    let mut changes = first.items;
    changes.extend(api.diff_page(&guest, &options, rest).await?.items);
    assert!(changes.iter().all(|entry| entry.change == DiffChange::Added), "{changes:#?}");
    let paths = Vec::from_iter(changes.iter().map(|entry| &*entry.path));
    assert_eq!(paths, ["/odd", "/odd/\x1b[2J\n", "/odd/\u{fffd}", "/odd/\u{fffd}"]);

    guest.suspend().await?;
    let listed = api.list_folder(&guest, "/odd", 1).await?;
    let exact = Vec::from_iter(listed.iter().filter_map(|entry| entry.path_base64.as_ref()));
    assert_eq!(exact, Vec::from_iter(changes.iter().filter_map(|it| it.path_base64.as_ref())));
    for (number, entry) in changes[1..].iter().enumerate() {
        let mut at = GuestPath::new(&entry.path);
        at.path_base64.clone_from(&entry.path_base64);
        let content = api.read_file(&guest, at).await?.bytes().await?;
        assert_eq!(content, format!("{number}\n").as_bytes());
    }
    let error = assert_refused(api.read_file(&guest, "/dev/shm/a").await, Code::NotOnDisk);
    assert_mentions(&error.message, "/dev/shm/a");
    assert_refused(api.read_file(&guest, "/odd/none").await, Code::NotFound);
    let past_the_end = api.read_range(&guest, "/odd/\x1b[2J\n", 2, None).await;
    assert_refused(past_the_end, Code::RangeNotSatisfiable);
    assert_refused(api.diff(&guest, &options.from("no-such-name")).await, Code::NotFound);
    assert_eq!(guest.record().await?.state, SandboxState::Suspended);
    Ok(())
}

async fn a_deleted_sandbox_is_read_until_its_history_is_dropped(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().history_s(600)).await?);
    guest.write("/last", b"words").await?;
    api.delete_sandbox(&guest).await?;
    assert!(guest.record().await?.history_until.is_some());
    assert_eq!(guest.read("/last").await?, b"words");
    assert_refused(api.write_file(&guest, "/last", "more").await, Code::NotFound);

    api.update_sandbox(&guest, &UpdateSandbox::default().history_s(None)).await?;
    assert_refused(api.read_file(&guest, "/last").await, Code::NotFound);
    guest.wait_released().await
}

async fn a_sandbox_from_e2b_gets_a_timeline_by_an_update(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let labels = t.mine().labels;
    let body = json!({"templateID": "base", "memoryMB": 256, "timeout": 600, "metadata": labels});
    let created = t.anonymous(Method::POST, "/v2/sandboxes").header("x-api-key", t.key());
    let created: Value = created.json(&body).send().await?.error_for_status()?.json().await?;
    let guest = t.guest(created["sandboxID"].as_str().context("it has no id")?);
    assert_eq!(api.timeline(&guest).await?, []);
    assert_refused(api.undo(&guest, 1).await, Code::Conflict);

    let updated = api.update_sandbox(&guest, &UpdateSandbox::default().timeline(10)).await?;
    assert_eq!(updated.timeline, Some(10));
    guest.sh("echo 1 >/count").await?;
    guest.sh("echo 2 >/count").await?;
    let first = saved_steps(&guest, 2).await?.remove(0).snapshot.context("it is not saved")?;
    let counted =
        api.timeline_with(&guest, &TimelineOptions::default().files_changed(true)).await?;
    assert_eq!(counted[1].files_changed, Some(1));

    let kept = api.keep_snapshot(&first, &CreateSnapshot::default().ttl_s(600)).await?;
    let copies = api.branch(&guest, &BranchSandbox::default().snapshot(&first)).await?;
    assert_eq!(t.guest(&copies.items[0].id).read("/count").await?, b"1\n");
    api.delete_sandbox(&guest).await?;
    assert_eq!(api.read_file(Source::snapshot(&kept.id), "/count").await?.bytes().await?, b"1\n");
    api.delete_snapshot(&kept.id).await?;
    guest.wait_released().await
}

async fn requests_that_race_an_undo_wait_or_say_that_history_changed(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let guest = t.create(&t.small().timeline(1000)).await?;
    guest.sh("true").await?;
    saved_steps(&guest, 1).await?;
    let tolerate = |outcome: coppice_client::Result<()>| match outcome {
        Err(error) if error.code() == Some(Code::HistoryChanged) => Ok(()),
        outcome => outcome,
    };
    // Each kind of request is repeated until the undo has raised the generation.
    let generation = guest.record().await?.generation;
    let commands = async {
        while guest.record().await?.generation == generation {
            tolerate(guest.run("true").await.map(drop))?;
        }
        anyhow::Ok(())
    };
    let uploads = async {
        while guest.record().await?.generation == generation {
            tolerate(api.write_file(&guest, "/raced", vec![7; 64 << 10]).await)?;
        }
        anyhow::Ok(())
    };
    let undo = async { api.undo(&guest, 1).await.context("undoing") };
    let (undone, (), ()) = tokio::try_join!(undo, commands, uploads)?;
    assert!(undone.last_undo.is_some(), "{undone:#?}");
    assert_eq!(guest.sh("echo alive").await?, "alive");
    Ok(())
}
