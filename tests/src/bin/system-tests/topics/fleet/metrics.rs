//! The port that operators' tools call, and the rules and dashboard that are built on it.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use coppice_client::{Code, api::ChangeWorker};
use coppice_mesh::Role;
use coppice_tests::{
    fleet::{Node, Prometheus},
    until,
};
use serde_json::Value;

use super::{T, hosts};
use crate::{fixtures::assert_refused, fleet_env::small};

const DASHBOARD: &str = include_str!("../../../../../../monitoring/dashboard.json");

cases! {
    on Fleet:
    a_node_that_is_not_ready_says_why.full(),
    prometheus_has_all_that_the_rules_and_the_dashboard_ask_for.full(),
}

async fn a_node_that_is_not_ready_says_why(t: &T) -> Result<()> {
    let says = async |node: &Node, reason: &str| {
        let refuses = |(status, text): (u16, String)| status == 503 && text.contains(reason);
        until(reason, async || Ok(node.http_get("/readyz").is_ok_and(refuses))).await?;
        assert_eq!(node.http_get("/healthz")?.0, 200);
        anyhow::Ok(())
    };
    let guest = t.create(&small()).await?;
    let (worker, gateway) = (hosts(t, &guest).await?.0, t.node("gateway-1")?);
    let members = t.members()?.items;
    let (members, spares): (Vec<_>, Vec<_>) =
        t.all(Role::Scheduler).partition(|node| members.iter().any(|it| it.name == node.name));
    spares[0].launch()?;
    says(spares[0], "is not a voting member").await?;
    spares[0].destroy().await?;

    // A follower is left alone, and then comes back from a restart with its leader's name on disk.
    let leader = t.leader().await?;
    let last = *members.iter().find(|it| it.name != leader.name).context("no follower")?;
    last.ready().await?;
    for member in members.iter().filter(|it| it.name != last.name) {
        member.kill().await?;
    }
    says(last, "knows no leader").await?;
    assert!(last.http_get("/metrics")?.1.contains("\ncoppice_raft_leader_known 0"));
    assert_eq!((worker.http_get("/readyz")?.0, gateway.http_get("/readyz")?.0), (200, 200));
    for node in [last, worker, gateway] {
        node.stop().await?;
        node.ensure_running().await?;
    }
    assert_eq!(last.http_get("/readyz")?.0, 503);
    says(worker, "no assignments from a leader").await?;
    says(gateway, "has not heard from a scheduler").await?;

    members.iter().try_for_each(|member| member.launch())?;
    for node in members.into_iter().chain([worker, gateway]) {
        node.ready().await?;
    }
    let metrics = worker.http_get("/metrics")?.1;
    assert!(metrics.contains("\ncoppice_worker_sandboxes 1"));
    assert!(metrics.contains("\ncoppice_worker_adoptions_total{outcome=\"ok\"} 1"));
    t.ensure_running().await?;
    guest.sh("true").await.map(drop)
}

async fn prometheus_has_all_that_the_rules_and_the_dashboard_ask_for(t: &T) -> Result<()> {
    // Only a gateway that serves TLS has a public certificate. HAProxy passes this one over.
    let (secure, pem) = (t.node("gateway-2")?, t.dir().join("public.pem"));
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    fs::write(&pem, own.cert.pem() + &own.signing_key.serialize_pem())?;
    secure.restart_with(&[("COPPICE_TLS_CERTIFICATE", &pem.to_string_lossy())]).await?;
    let prometheus = Prometheus::start(t).await?;
    let gives = async |expression: &str| {
        until(expression, async || Ok(!prometheus.query(expression)?.is_empty())).await
    };
    let nodes = t.nodes().iter().filter(|node| node.process().is_ok()).count();
    gives(&format!("sum(up) == {nodes}")).await?;

    let api = t.api();
    let guest = t.create(&small().name("private-name").timeline(1)).await?;
    // The histograms of steps and of disk reads appear with their first samples.
    guest.sh("true").await?;
    guest.suspend().await?;
    guest.read("/etc/passwd").await?;
    api.cordon("worker-1", &ChangeWorker::default()).await?;
    guest.resume().await?;
    assert_refused(api.sandbox("private-typo").await, Code::NotFound);
    api.collect().await?;
    for expression in [
        r#"sum(coppice_sandboxes{state="running"}) == 1"#,
        r#"sum(coppice_workers{condition="cordoned"}) == 1"#,
        r#"sum(coppice_fleet_vcpus{kind="reserved"}) > 0"#,
        "sum(coppice_raft_is_leader) == 1 and sum(coppice_raft_leader_known) == 3",
        r#"coppice_gateway_requests_total{route="/v1/sandboxes/{sandbox}",status="404"} > 0"#,
        r#"coppice_worker_operations_total{operation="suspend",outcome="ok"} > 0"#,
        r#"coppice_store_bytes_total{job="coppice-worker",operation="put"} > 0"#,
        r#"coppice_phase_duration_seconds_count{owner="vmm",phase="save"} > 0"#,
        r#"coppice_collection_rounds_total{outcome="ok"} > 0"#,
        "time() - coppice_backup_timestamp_seconds < coppice_backup_interval_seconds",
    ] {
        gives(expression).await?;
    }

    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let queries = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries =
        Vec::from_iter(queries.map(|it| text(&it["expr"]).replace("$__rate_interval", "1m")));
    for query in &queries {
        gives(query).await?;
    }
    let groups = prometheus.api("rules", &[])?;
    let rules = Vec::from_iter(items(&groups["groups"]).flat_map(|group| items(&group["rules"])));
    assert!(!queries.is_empty() && !rules.is_empty());
    for rule in &rules {
        assert_eq!(rule["health"], "ok", "{rule}");
    }
    for expression in
        rules.iter().map(|it| text(&it["query"])).chain(queries.iter().map(|it| &**it))
    {
        let selectors = selectors(expression);
        assert!(!selectors.is_empty(), "{expression}");
        for selector in selectors {
            // No request has failed, so there is no series of failures.
            let selector = selector.replace(r#"status=~"5..""#, r#"status=~"4..""#);
            assert!(!prometheus.query(&selector)?.is_empty(), "no {selector}, of {expression}");
        }
    }

    let all = Value::from(prometheus.query(r#"{job=~".+"}"#)?).to_string();
    assert!(!all.contains("private-") && !all.contains(guest.id()) && !all.contains(t.key()));
    assert_eq!(reqwest::get(format!("{}/metrics", t.url())).await?.status(), 404);
    secure.restart_with(&[]).await
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Each metric that an expression names, with its matchers: every word that is nothing else.
fn selectors(mut rest: &str) -> BTreeSet<&str> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_.+".contains(c);
    let mut found = BTreeSet::new();
    while let Some(start) = rest.find(is_word) {
        rest = &rest[start..];
        let (word, after) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
        let through = |close| rest.find(close).map_or(rest.len(), |at| at + 1);
        let is_call = after.starts_with('(') || after.starts_with(" by");
        let is_name = word.starts_with(char::is_alphabetic) && !is_call;
        let end = match word {
            "by" => through(')'),
            "and" | "or" | "unless" => word.len(),
            _ if is_name => {
                let end = if after.starts_with('{') { through('}') } else { word.len() };
                found.insert(&rest[..end]);
                end
            }
            _ => word.len(),
        };
        rest = &rest[end..];
    }
    found
}
