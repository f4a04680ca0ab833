//! Webhooks, whose receivers are on the isolated network.

use anyhow::{Context, Result, ensure};
use coppice_client::{Code, api::CreateWebhook};
use coppice_tests::{
    internet::{HOST, PRIVATE, PUBLIC},
    until,
};

use crate::{
    e2b_sdks::pytest,
    egress::{A, B},
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    both_kinds_of_signature_pass_their_receivers_checks.isolated().qemu_only(),
    a_receiver_obeys_the_address_rules_and_its_failures_are_shown.isolated().qemu_only(),
}

async fn both_kinds_of_signature_pass_their_receivers_checks(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_webhooks.py")).await
}

async fn coppice(t: &TestEnv, line: &str) -> Result<String> {
    let output = t.cli(&Vec::from_iter(line.split(' '))).output().await?;
    ensure!(output.status.success(), "coppice {line}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

async fn a_receiver_obeys_the_address_rules_and_its_failures_are_shown(t: &TestEnv) -> Result<()> {
    let (api, internet) = (t.api(), t.internet());
    internet.point(B, PRIVATE);
    for host in ["127.0.0.1", &PRIVATE.to_string(), &HOST.to_string(), B] {
        let created = api.create_webhook(&CreateWebhook::new(format!("http://{host}/"))).await;
        assert_mentions(&assert_refused(created, Code::InvalidRequest).message, "its address is");
    }

    // A redirect is a failure, even to an address that is allowed.
    internet.point(B, PUBLIC);
    let create = format!("webhook create https://{A}/redirect --event sandbox.running");
    assert!(coppice(t, &create).await?.starts_with("whsec_"));
    let id = api.webhooks().await?.pop().context("there is no webhook")?.id;
    let guest = t.sandbox().await?;
    until("a failure", async || Ok(api.webhook(&id).await?.last_error.is_some())).await?;
    assert_mentions(&coppice(t, "webhook ls").await?, "behind: the receiver answered 302");

    coppice(t, &format!("webhook update {id} --url https://{A}/events")).await?;
    let delivered = format!("webhook deliveries {id} --outcome delivered");
    until("a delivery", async || Ok(coppice(t, &delivered).await?.contains(guest.id()))).await?;
    let mut urls = Vec::from_iter(internet.requests().into_iter().map(|request| request.url));
    urls.dedup();
    assert_eq!(urls, [format!("https://{A}/redirect"), format!("https://{A}/events")]);
    coppice(t, &format!("webhook rm {id}")).await?;
    assert_refused(api.webhook(&id).await, Code::NotFound);
    Ok(())
}
