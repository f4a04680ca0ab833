//! Usage, as a team would bill from it.

use std::{fs, time::Instant};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client, Code,
    api::{CreateKey, RunCommand, Timestamp, UsageGrouping, UsageItem, UsageQuery},
};
use coppice_proto::agent::USER_LINK;
use coppice_tests::eventually;

use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_tenant_is_billed_for_what_its_sandbox_reserved_and_used,
    cpu_time_from_before_a_restart_of_the_worker_is_counted_once.breakable().full(),
}

/// Sends 100 datagrams of 1,000 bytes to the other end of the guest's link, which refuses them.
fn send_datagrams() -> RunCommand {
    let gateway = USER_LINK.host_ip;
    RunCommand::shell(format!(
        "python3 -c \"import socket; s = socket.socket(type=socket.SOCK_DGRAM); \
         [s.sendto(bytes(1000), ('{gateway}', 9)) for _ in range(100)]\""
    ))
}

/// Waits for a sandbox's last measurement, which follows the end of its VM.
async fn measured(api: &Client, query: &UsageQuery, id: &str, cpu_s: f64) -> Result<UsageItem> {
    let query = query.clone().by(UsageGrouping::Sandbox);
    eventually("the sandbox's CPU time", async || {
        let mut items = api.usage(&query).await?.items.into_iter();
        Ok(items.find(|it| it.group.as_deref() == Some(id) && it.cpu_used_s > cpu_s))
    })
    .await
}

async fn a_tenant_is_billed_for_what_its_sandbox_reserved_and_used(t: &TestEnv) -> Result<()> {
    let tenant = format!("billed{}", rand::random::<u32>());
    let key = t.api().create_key(&CreateKey::default().tenant(&tenant)).await?;
    let api = Client::new(t.api().url().as_str(), &*key.secret)?;
    let (query, before) = (UsageQuery::default().from(Timestamp::now()), Instant::now());
    let sandbox = api.create_sandbox(&t.small().label("customer", "=1+1")).await?;
    let created = Instant::now();
    let sent = api.run(&sandbox.id, &send_datagrams()).await?;
    assert_eq!(sent.stderr, "");
    let least_s = created.elapsed().as_secs_f64();
    api.suspend(&sandbox.id).await?;
    let most_s = before.elapsed().as_secs_f64();

    eventually("the last measurement", async || {
        Ok(api.usage(&query).await?.items.into_iter().find(|it| it.egress_bytes >= 50_000))
    })
    .await?;
    let item = measured(&api, &query, &sandbox.id, 0.0).await?;
    let reserved_s = item.vcpu_s / f64::from(sandbox.vcpus);
    assert!((least_s..most_s).contains(&reserved_s), "{item:?} for {least_s} to {most_s} s");
    assert!((item.memory_mib_s - reserved_s * f64::from(MEMORY_MIB)).abs() < 0.001, "{item:?}");
    assert!(item.egress_bytes < 200_000 && item.uploaded_bytes > 0, "{item:?}");

    // The tenant sees only itself, and an admin sees it among the others.
    let by_key = api.usage(&query.clone().by(UsageGrouping::Key)).await?.items;
    let [only] = &by_key[..] else { panic!("{by_key:?}") };
    assert_eq!((only.group.as_ref(), only.vcpu_s), (Some(&key.key.id), item.vcpu_s));
    assert!(t.api().usage(&query.clone().by(UsageGrouping::Key)).await?.items.contains(only));
    assert_refused(api.usage(&query.clone().tenant("default")).await, Code::Forbidden);

    let from = query.from.context("it has a start")?.to_string();
    let args = ["usage", "--from", &from, "--by", "label:customer", "--tenant", &tenant, "--csv"];
    let output = t.cli(&args).output().await?;
    ensure!(output.status.success(), "{output:?}");
    let row = format!("\"'{tenant}\",\"'=1+1\",{},", item.vcpu_s);
    assert_mentions(&String::from_utf8(output.stdout)?, &row);
    Ok(api.delete_sandbox(&sandbox.id).await?)
}

async fn cpu_time_from_before_a_restart_of_the_worker_is_counted_once(t: &TestEnv) -> Result<()> {
    let query = UsageQuery::default().from(Timestamp::now());
    let guest = t.sandbox().await?;
    let stat = guest.vm()?.vmm()?.path("stat");
    let cpu_s = || {
        // `utime` and `stime`, in hundredths of a second, are the 12th and 13th after the name.
        let stat = fs::read_to_string(&stat)?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        anyhow::Ok(fields.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
    };
    let began_s = cpu_s()?;
    guest.sh("timeout 3 sh -c 'while :; do :; done' || true").await?;
    t.kill().await?;
    t.ensure_running().await?;
    guest.until("true").await?;
    t.api().pause(guest.id()).await?;
    let ended_s = cpu_s()?;
    t.api().delete_sandbox(guest.id()).await?;

    // The kernel's two counts of the same time differ by a few ticks.
    let item = measured(&t.api(), &query, guest.id(), ended_s - began_s - 0.1).await?;
    assert!(item.cpu_used_s < ended_s + 0.1, "{item:?} of {ended_s} s");
    Ok(())
}
