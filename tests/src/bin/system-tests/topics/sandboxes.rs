//! Making, finding, changing and deleting sandboxes.

use anyhow::Result;
use coppice_client::{
    Code, Paging,
    api::{RunCommand, Sandbox, SandboxFilter, SandboxState, UpdateSandbox},
};
use coppice_tests::Settings;
use reqwest::Method;

use crate::{
    fixtures::assert_refused,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_sandbox_runs_until_it_is_deleted_and_leaves_nothing.brief(),
    a_create_restores_the_template_and_does_not_boot,
    a_name_stands_for_one_sandbox_at_a_time,
    lists_are_filtered_and_paged_and_so_is_deleting,
    a_patch_merges_labels_and_environment,
    a_pause_stops_the_guest_and_a_resume_carries_on.brief(),
    creates_with_one_idempotency_key_make_one_sandbox,
    the_base_template_has_its_tools_and_its_user,
    the_api_describes_itself,
}

async fn a_sandbox_runs_until_it_is_deleted_and_leaves_nothing(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().label("job", "7")).await?;
    let record = guest.record().await?;
    assert!(record.id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()));
    assert_eq!((record.state, &*record.template), (SandboxState::Running, "base"));
    assert_eq!((record.memory_mib, &*record.labels["job"]), (MEMORY_MIB, "7"));
    assert_eq!(record.vmm.as_ref(), Some(&Settings::get().vmm));
    assert_eq!(guest.sh("uname -n").await?, guest.id());
    let vmm = guest.vm()?.vmm()?;

    t.api().delete_sandbox(&guest).await?;
    guest.wait_released().await?;
    assert!(!vmm.is_alive());
    assert_eq!(guest.record().await?.state, SandboxState::Deleted);
    assert_eq!(t.api().sandboxes(&t.mine()).await?, []);
    assert_refused(guest.run("true").await, Code::NotFound);
    t.api().delete_sandbox(&guest).await?;
    Ok(())
}

async fn a_create_restores_the_template_and_does_not_boot(t: &TestEnv) -> Result<()> {
    let (first, second) = (t.sandbox().await?, t.sandbox().await?);
    let agent_started = "cut -d' ' -f22 /proc/1/stat; grep -m1 stack /proc/1/maps";
    assert_eq!(first.sh(agent_started).await?, second.sh(agent_started).await?);
    assert!(t.api().template("base").await?.built);
    Ok(())
}

async fn a_name_stands_for_one_sandbox_at_a_time(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().name("alder")).await?;
    assert_eq!(t.guest("alder").sh("uname -n").await?, guest.id());
    assert_refused(t.api().create_sandbox(&t.small().name("alder")).await, Code::NameTaken);

    t.api().update_sandbox("alder", &UpdateSandbox::default().name("birch")).await?;
    assert_refused(t.api().sandbox("alder").await, Code::NotFound);
    let second = t.create(&t.small().name("alder")).await?;
    let rename = UpdateSandbox::default().name("birch");
    assert_refused(t.api().update_sandbox(&second, &rename).await, Code::NameTaken);
    t.api().delete_sandbox("birch").await?;
    t.api().update_sandbox(&second, &rename).await?;
    assert_eq!(t.api().sandbox("birch").await?.id, second.id());
    Ok(())
}

async fn lists_are_filtered_and_paged_and_so_is_deleting(t: &TestEnv) -> Result<()> {
    let ids = |list: Vec<Sandbox>| list.into_iter().map(|it| it.id).collect::<Vec<_>>();
    let a = t.create(&t.small().label("team", "red")).await?;
    let b = t.create(&t.small().label("team", "red")).await?;
    let c = t.create(&t.small().label("team", "blue")).await?;
    t.api().pause(&b).await?;
    let (api, red) = (t.api(), t.mine().label("team", "red"));
    assert_eq!(ids(api.sandboxes(&red).await?), [a.id(), b.id()]);
    assert_eq!(ids(api.sandboxes(&red.clone().state(SandboxState::Running)).await?), [a.id()]);

    let first = api.sandbox_page(&t.mine(), Paging { limit: Some(2), cursor: None }).await?;
    assert_eq!(ids(first.items), [a.id(), b.id()]);
    assert_refused(api.delete_sandboxes(&SandboxFilter::default()).await, Code::InvalidRequest);
    assert_eq!(api.delete_sandboxes(&red).await?.len(), 2);
    // The cursor outlives the sandbox that it points at.
    let next = Paging { limit: Some(2), cursor: first.next_cursor };
    let last = api.sandbox_page(&t.mine(), next).await?;
    assert_eq!(last.next_cursor, None);
    assert_eq!(ids(last.items), [c.id()]);
    a.wait_released().await?;
    b.wait_released().await
}

async fn a_patch_merges_labels_and_environment(t: &TestEnv) -> Result<()> {
    let request = t.small().env("A", "1").env("B", "2").env("C", "3").label("old", "x");
    let guest = t.create(&request).await?;
    let show = r#"echo "$A ${B-unset} $C""#;
    assert_eq!(guest.sh(show).await?, "1 2 3");

    let patch = UpdateSandbox::default().env("A", "4").remove_env("B");
    let patch = patch.remove_label("old").label("new", "y");
    let labels = t.api().update_sandbox(&guest, &patch).await?.labels;
    assert!(labels.len() == 2 && labels["new"] == "y", "{labels:?}");
    assert_eq!(guest.sh(show).await?, "4 unset 3");
    let overlaid = t.api().run(&guest, &RunCommand::shell(show).env("C", "5")).await?;
    assert_eq!(overlaid.stdout, "4 unset 5\n");
    Ok(())
}

async fn a_pause_stops_the_guest_and_a_resume_carries_on(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.start("while :; do echo >> /dev/shm/ticks; sleep 0.1; done").await?;
    guest.until("[ -s /dev/shm/ticks ]").await?;
    let vmm = guest.vm()?.vmm()?;
    let ticks = async || anyhow::Ok(guest.read("/dev/shm/ticks").await?.len());

    let (began, before) = (std::time::Instant::now(), ticks().await?);
    for _ in 0..2 {
        assert_eq!(t.api().pause(&guest).await?.state, SandboxState::Paused);
    }
    assert_refused(guest.run("true").await, Code::SandboxPaused);
    // The time that passes is what is tested here.
    let pause = coppice_tests::scaled_timeout(4);
    tokio::time::sleep(pause).await;
    for _ in 0..2 {
        assert_eq!(guest.resume().await?.state, SandboxState::Running);
    }
    let after = ticks().await?;

    let could_tick = usize::try_from((began.elapsed() - pause).as_millis() / 100)? + 3;
    assert!(after - before <= could_tick, "{} ticks while paused", after - before);
    assert_eq!(guest.vm()?.vmm()?, vmm);
    coppice_tests::until("the next tick", async || Ok(ticks().await? > after)).await
}

async fn creates_with_one_idempotency_key_make_one_sandbox(t: &TestEnv) -> Result<()> {
    let (api, request) = (t.api().idempotent("one-create"), t.small());
    let (a, b) = tokio::try_join!(api.create_sandbox(&request), api.create_sandbox(&request))?;
    assert_eq!(a.id, b.id);
    assert_eq!(api.create_sandbox(&request).await?.id, a.id);
    assert_refused(
        api.create_sandbox(&request.label("other", "x")).await,
        Code::IdempotencyMismatch,
    );
    assert_eq!(t.api().sandboxes(&t.mine()).await?.len(), 1);
    Ok(())
}

async fn the_base_template_has_its_tools_and_its_user(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let tools = "bash ls python3 python pip git curl sudo apt ip nft ps";
    guest.sh(&format!("for tool in {tools}; do type $tool || exit; done")).await?;
    guest.sh("[ -s /etc/ssl/certs/ca-certificates.crt ]").await?;
    assert_eq!(guest.sh("echo $UID $PWD; python -Sc 'print(6 * 7)'").await?, "0 /root\n42");
    let as_user = RunCommand::shell("id -un; pwd; touch x /tmp/x && sudo -n id -u").user("user");
    assert_eq!(t.api().run(&guest, &as_user).await?.stdout, "user\n/home/user\n0\n");
    Ok(())
}

async fn the_api_describes_itself(t: &TestEnv) -> Result<()> {
    let answer = t.anonymous(Method::GET, "/v1/openapi.json").send().await?.error_for_status()?;
    let description: serde_json::Value = answer.json().await?;
    assert!(description["paths"]["/v1/sandboxes"]["post"].is_object());
    Ok(())
}
