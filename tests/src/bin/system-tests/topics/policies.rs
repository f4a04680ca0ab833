//! A policy holds from the moment that it is set, through all that can happen to its sandbox, its
//! worker and its gateway.

use std::fs;

use anyhow::{Context, Result};
use coppice_client::api::{BranchSandbox, Network};
use coppice_proto::agent::{EGRESS_ROOT_FILE, TRUST_BUNDLE};
use coppice_tests::{
    host::{Process, status_field},
    internet::PUBLIC,
    until,
};
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::json;

use crate::{
    egress::{A, B, allowing, echo},
    fixtures::assert_mentions,
    test_env::TestEnv,
};

cases! {
    a_malformed_policy_is_refused_with_the_right_form.isolated(),
    a_change_ends_the_connections_that_it_no_longer_allows.isolated(),
    a_policy_is_kept_by_suspend_rollback_and_branch_but_not_by_a_snapshot.isolated(),
    a_restore_resets_outside_connections_and_keeps_looked_up_addresses.isolated(),
    the_egress_root_is_trusted_after_a_boot_and_an_update_of_the_bundle.isolated(),
    connections_outlive_the_worker_and_nothing_leaves_without_a_gateway.isolated(),
    the_gateway_has_no_privilege_and_no_credential_of_the_bucket.isolated(),
}

async fn a_malformed_policy_is_refused_with_the_right_form(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    for (network, complaint) in [
        (json!({"allow": ["https://example.test/path"]}), "as in `example.test`"),
        (json!({"deny": ["exa mple"]}), "network.deny[0]"),
        (json!({"allow": [7]}), "a rule, as in"),
        (json!({"alow": []}), "unknown field `alow`"),
        (json!({"allow": [{"host": A, "port": 22}]}), "unknown field `port`"),
        (json!({"allow": [{"host": A, "tls": "off"}]}), "`inspect` or `passthrough`"),
        (json!({"credentials": [{"host": A}]}), "`header` and `value`"),
    ] {
        let put = t.http(Method::PUT, &format!("/v1/sandboxes/{}/network", guest.id()));
        let create = t.http(Method::POST, "/v1/sandboxes").json(&json!({"network": network}));
        for request in [put.json(&network), create] {
            let response = request.send().await?;
            assert_eq!(response.status(), 400, "{network}");
            assert_mentions(&response.text().await?, complaint);
        }
    }
    assert_eq!(guest.record().await?.network, allowing([A]));
    Ok(())
}

async fn a_change_ends_the_connections_that_it_no_longer_allows(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([&echo(A), &echo(B)])).await?;
    let (to_a, to_b) =
        (t.open_echo_connection(&guest, A).await?, t.open_echo_connection(&guest, B).await?);
    t.api().set_network(&guest, &allowing([&echo(B)])).await?;
    guest.finish(&to_a).await?;
    t.assert_echoed(&guest, &to_b, "still here").await?;

    // Neither a pause nor an operation holds a change up.
    t.api().pause(&guest).await?;
    let (api, nothing) = (t.api(), Network::default());
    let (snapshot, changed) = tokio::join!(guest.snapshot(), api.set_network(&guest, &nothing));
    assert_eq!(snapshot.and(Ok(changed?))?.network, nothing);
    guest.resume().await?;
    guest.finish(&to_b).await.map(drop)
}

async fn a_policy_is_kept_by_suspend_rollback_and_branch_but_not_by_a_snapshot(
    t: &TestEnv,
) -> Result<()> {
    let (to_a, to_b) = (format!("http://{A}"), format!("http://{B}"));
    let guest = t.sandbox_with(allowing([B])).await?;
    let snapshot = guest.snapshot().await?;
    guest.suspend().await?;
    t.api().set_network(&guest, &allowing([A])).await?;
    assert_eq!(t.api().network_log(&guest).await?, []);
    guest.resume().await?;
    t.assert_reaches(&guest, &to_a).await?;
    t.api().rollback(&guest, &snapshot.id).await?;

    let branch = async |request: BranchSandbox| {
        anyhow::Ok(t.guest(&t.api().branch(&guest, &request).await?.items[0].id))
    };
    let heir = branch(BranchSandbox::default()).await?;
    let rebel = branch(BranchSandbox::default().network(allowing([B]))).await?;
    for (guest, open, shut) in
        [(&guest, &to_a, &to_b), (&heir, &to_a, &to_b), (&rebel, &to_b, &to_a)]
    {
        t.assert_reaches(guest, open).await?;
        t.assert_blocked(guest, shut, "000").await?;
    }
    let stranger = t.restore(&snapshot).await?;
    assert_eq!(stranger.record().await?.network, Network::default());
    t.assert_blocked(&stranger, &to_b, "000").await.map(drop)
}

async fn a_restore_resets_outside_connections_and_keeps_looked_up_addresses(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing([&echo("*.example.test")])).await?;
    let address = guest.sh(&format!("getent ahostsv4 {A} | head -1 | cut -d' ' -f1")).await?;
    let reader = t.open_echo_connection(&guest, A).await?;
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(guest.finish(&reader).await?.exit.exit_code, Some(1));
    // Nothing but the snapshot's record of lookups leads from this address to a name.
    t.open_echo_connection(&guest, &address).await.map(drop)
}

async fn the_egress_root_is_trusted_after_a_boot_and_an_update_of_the_bundle(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    let url = format!("https://{A}");
    // Linking every public CA again would take minutes under emulation.
    guest.sh(": >/etc/ca-certificates.conf; find /etc/ssl/certs -mindepth 1 -delete").await?;
    t.assert_blocked(&guest, &url, "000").await?;
    guest.sh("update-ca-certificates").await?;
    t.assert_reaches(&guest, &url).await?;

    guest.sh(&format!("rm -r /etc/ssl/certs {EGRESS_ROOT_FILE}")).await?;
    guest.resume_disk_only().await?;
    let (root, bundle) = (guest.read(EGRESS_ROOT_FILE).await?, guest.read(TRUST_BUNDLE).await?);
    assert!(bundle.ends_with(&root) && bundle.len() > 100 * root.len());
    t.assert_reaches(&guest, &url).await
}

/// How many connections a VMM's namespace has refused.
fn resets(vmm: Process) -> Result<u64> {
    let counters = fs::read_to_string(vmm.path("net/snmp"))?;
    let mut tcp = counters.lines().filter(|line| line.starts_with("Tcp:"));
    let (names, values) = tcp.next().zip(tcp.next()).context("there are no TCP counters")?;
    let found = names.split(' ').zip(values.split(' ')).find(|(name, _)| *name == "OutRsts");
    Ok(found.context("resets are not counted")?.1.parse()?)
}

async fn connections_outlive_the_worker_and_nothing_leaves_without_a_gateway(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing(["public"])).await?;
    let (held, gateway) = (t.open_echo_connection(&guest, A).await?, t.gateway()?);
    t.kill().await?;
    t.ensure_running().await?;
    t.assert_echoed(&guest, &held, "still here").await?;
    assert_eq!(t.gateway()?, gateway);

    let address = PUBLIC;
    guest.start(&format!("while sleep 0.1; do : >/dev/tcp/{address}/80; done")).await?;
    let arrives = || until("an arrival", async || Ok(!t.internet().take_events().is_empty()));
    let vmm = guest.vm()?.vmm()?;
    let three_more_attempts = async || {
        let before = resets(vmm)?;
        until("the guest to be refused", async || Ok(resets(vmm)? >= before + 3)).await
    };
    t.internet().take_events();
    arrives().await?;
    t.kill().await?;
    gateway.signal(Signal::SIGKILL);
    until("the gateway to end", async || Ok(!gateway.is_alive())).await?;
    three_more_attempts().await?;
    t.internet().take_events();
    three_more_attempts().await?;
    assert_eq!(t.internet().take_events(), []);
    t.ensure_running().await?;
    arrives().await?;

    // A worker that is there replaces its gateway at once, with the CA and the policy.
    t.api().set_network(&guest, &allowing([A])).await?;
    t.gateway()?.signal(Signal::SIGKILL);
    guest.until(&format!("curl -sf https://{A}")).await?;
    t.assert_blocked(&guest, &format!("http://{address}"), "403").await.map(drop)
}

async fn the_gateway_has_no_privilege_and_no_credential_of_the_bucket(t: &TestEnv) -> Result<()> {
    let gateway = t.gateway()?;
    assert_ne!(status_field(&gateway.path("status"), "Uid")?, "0");
    assert_eq!(status_field(&gateway.path("status"), "CapEff")?, "0000000000000000");
    let has_keys =
        |it: Process| anyhow::Ok(fs::read_to_string(it.path("environ"))?.contains("AWS_"));
    assert!(has_keys(t.pager()?)? && !has_keys(gateway)?);
    Ok(())
}
