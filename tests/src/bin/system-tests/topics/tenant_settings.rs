//! A tenant's defaults and maxima, and what `coppice ls` shows of a forgotten sandbox.

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client, Code,
    api::{CreateKey, Network, OnTtl, RunCommand, Sandbox, SandboxState, UpdateSandbox},
};
use coppice_tests::{eventually, until};
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    defaults_and_maxima_hold_on_both_fronts_and_end_a_forgotten_sandbox,
    ls_shows_idle_time_expiry_and_why_a_sandbox_failed.full(),
}

/// Runs the command line with `key`, and returns what it printed.
async fn coppice(t: &TestEnv, key: &str, line: &str) -> Result<String> {
    let args = Vec::from_iter(line.split(' '));
    let output = t.cli(&args).env("COPPICE_API_KEY", key).output().await?;
    ensure!(output.status.success(), "coppice {line}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

async fn deleted(api: &Client, id: &str) -> Result<Sandbox> {
    let probe =
        async || Ok(Some(api.sandbox(id).await?).filter(|it| it.state == SandboxState::Deleted));
    eventually("the sandbox's deletion", probe).await
}

async fn defaults_and_maxima_hold_on_both_fronts_and_end_a_forgotten_sandbox(
    t: &TestEnv,
) -> Result<()> {
    let (admin, tenant) = (t.key(), format!("limited{}", rand::random::<u32>()));
    coppice(t, &admin, &format!("tenant set {tenant} --max-ttl 1h --max-memory {MEMORY_MIB}"))
        .await?;
    let key = t.api().create_key(&CreateKey::default().tenant(&tenant)).await?.secret;
    let api = Client::new(t.api().url().as_str(), &*key)?;
    coppice(t, &key, "tenant defaults --ttl 20m --allow example.test").await?;
    assert_mentions(&coppice(t, &key, "tenant get").await?, "example.test");

    let e2b = |path: &str, body: Value| {
        t.anonymous(Method::POST, path).header("x-api-key", &key).json(&body).send()
    };
    let too_large = assert_refused(
        api.create_sandbox(&t.small().memory_mib(2 * MEMORY_MIB)).await,
        Code::InvalidRequest,
    );
    assert_mentions(&too_large.message, "memory_mib would be");
    let create = json!({"templateID": "base", "memoryMB": MEMORY_MIB});
    let created: Value = e2b("/v2/sandboxes", create).await?.error_for_status()?.json().await?;
    let id = created["sandboxID"].as_str().context("it has no id")?;
    let record = api.sandbox(id).await?;
    assert_eq!(record.ttl_s, Some(1200));
    assert_eq!(record.network, Network::default().allow("example.test"));
    assert_mentions(&coppice(t, &key, "ls").await?, "delete in ");

    let too_long = e2b(&format!("/sandboxes/{id}/timeout"), json!({"timeout": 3601})).await?;
    assert_eq!(too_long.status(), 400);
    assert_mentions(&too_long.text().await?, "ttl_s would be 3601");
    let for_ever = UpdateSandbox::default().ttl_s(None);
    assert_refused(api.update_sandbox(id, &for_ever).await, Code::InvalidRequest);

    coppice(t, &admin, &format!("tenant set {tenant} --max-ttl 1 --max-retain 1")).await?;
    let ended = deleted(&api, id).await?;
    assert_eq!(ended.on_ttl, OnTtl::Suspend);
    assert_eq!(ended.reason.context("it has no reason")?.code, "retention");
    t.guest(id).wait_released().await
}

async fn ls_shows_idle_time_expiry_and_why_a_sandbox_failed(t: &TestEnv) -> Result<()> {
    let busy = t.sandbox().await?;
    busy.start("cat").await?;
    let guest = t.create(&t.small().ttl_s(86_400).on_ttl(OnTtl::Suspend)).await?;
    t.api().start(&guest, &RunCommand::argv(["sleep", "30000"]).keep_awake(false)).await?;
    // The cells from IDLE on.
    let row = async || {
        let table = coppice(t, &t.key(), "ls").await?;
        let column = table.find("IDLE").context("there is no such column")?;
        let row = table.lines().find(|row| row.starts_with(guest.id())).context("it is missing")?;
        anyhow::Ok(row[column..].to_owned())
    };

    until("an idle time", async || Ok(guest.record().await?.idle_since.is_some())).await?;
    assert_eq!(busy.record().await?.idle_since, None);
    let idle = row().await?;
    assert!(idle.starts_with(|first: char| first.is_ascii_digit()), "{idle}");
    assert_mentions(&idle, "suspend in 23h");

    guest.start("cat").await?;
    until("its use to show", async || Ok(guest.record().await?.idle_since.is_none())).await?;

    guest.vm()?.vmm()?.signal(Signal::SIGKILL);
    let code = guest.failure().await?.code;
    assert_mentions(&row().await?, &format!("{code}: "));
    Ok(())
}
