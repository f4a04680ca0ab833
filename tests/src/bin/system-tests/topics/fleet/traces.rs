//! Following one request through the fleet, by its trace and by its id.

use std::fs;

use anyhow::{Context, Result};
use coppice_client::api::ChangeWorker;
use coppice_mesh::Role;
use coppice_tests::{
    fleet::{Collector, Fleet, Node, Span},
    until,
};
use serde_json::{Value, json};

use super::{T, hosts, retry_request};
use crate::fleet_env::small;

const CLIENTS_SPAN: &str = "00f067aa0ba902b7";
const PRIVATE: &str = "private-words";

cases! {
    on Fleet:
    a_request_is_one_trace_and_one_id_in_every_role.full(),
}

async fn a_request_is_one_trace_and_one_id_in_every_role(t: &T) -> Result<()> {
    let collector = Collector::start(t.listen_outside()?)?;
    let guest = t.create(&small().name(PRIVATE)).await?;
    let (home, other) = hosts(t, &guest).await?;
    let daemons = || ["pager", "egress"].map(|name| home.resources.daemon(name).ok());
    let before = daemons();
    for node in running(t) {
        // The others send nothing but what a gateway has chosen to.
        let ratio = if node.role == Role::Gateway { "1" } else { "0" };
        node.restart_with(&[
            ("COPPICE_OTLP_ENDPOINT", &collector.url),
            ("COPPICE_TRACE_SAMPLE_RATIO", ratio),
            ("COPPICE_LOG_FORMAT", "json"),
            ("COPPICE_LOG", "warn,coppice=debug,openraft=off"),
        ])
        .await?;
    }
    t.ensure_running().await?;
    assert!(daemons() == before && before.iter().all(Option::is_some));
    let environment = fs::read_to_string(other.resources.daemon("egress")?.path("environ"))?;
    assert!(environment.contains("COPPICE_LOG_FORMAT=json"));
    retry_request(async || guest.run("true").await).await?;

    let [unsampled, command, suspend] =
        [(); 3].map(|()| format!("{:032x}", rand::random::<u128>()));
    let script = json!({"command": format!("echo {PRIVATE}"), "wait_s": 30});
    post(t, "commands", &script, Some((&unsampled, "00"))).await?;
    post(t, "commands", &script, Some((&command, "01"))).await?;
    let request_id = post(t, "suspend", &Value::Null, Some((&suspend, "01"))).await?;
    t.api().cordon(&home.name, &ChangeWorker::default()).await?;
    let resume_id = post(t, "resume", &json!({}), None).await?;

    let lines = async |trace: &str, root: &str, lines: &[&str]| {
        for line in lines {
            let arrived = async || {
                Ok(ancestries(&collector.spans(), trace, root).contains(&line.to_string()))
            };
            let seen = || format!("{:#?}", ancestries(&collector.spans(), trace, root));
            until(line, arrived).await.with_context(seen)?;
        }
        anyhow::Ok(())
    };
    lines(&command, CLIENTS_SPAN, &["commands > worker Run > guest.answer"]).await?;
    let suspending = [
        "suspend > scheduler Suspend > coppice.commit",
        "suspend > scheduler Suspend > worker suspend > guest.sync",
        "suspend > scheduler Suspend > worker suspend > vmm.pause",
        "suspend > scheduler Suspend > worker suspend > vmm.save",
        "suspend > scheduler Suspend > worker suspend > coppice.upload > store.put",
        "suspend > scheduler Suspend > worker suspend > coppice.report > scheduler Report > coppice.commit",
    ];
    lines(&suspend, CLIENTS_SPAN, &suspending).await?;
    let is_resume = |span: &Span| span.attributes.get("request_id") == Some(&resume_id);
    until("a trace to be begun", async || Ok(collector.spans().iter().any(is_resume))).await?;
    let resume = collector.spans().into_iter().find(is_resume).context("it is there")?.trace;
    let resuming = [
        "resume > scheduler Resume > coppice.place",
        "resume > scheduler Resume > worker start > coppice.slot",
        "resume > scheduler Resume > worker start > coppice.fetch > store.get",
        "resume > scheduler Resume > worker start > coppice.attach",
        "resume > scheduler Resume > worker start > coppice.jail",
        "resume > scheduler Resume > worker start > vmm.load",
        "resume > scheduler Resume > worker start > guest.wake",
    ];
    lines(&resume, "", &resuming).await?;

    let spans = collector.spans();
    assert!(spans.iter().all(|span| span.trace != unsampled && !span.name.contains("/readyz")));
    let is_discreet = |text: &str| !text.contains(PRIVATE) && !text.contains(t.key());
    assert!(is_discreet(&format!("{spans:?}")));
    for role in [Role::Gateway, Role::Scheduler, Role::Worker] {
        let span = spans.iter().find(|it| it.trace == suspend && it.name.starts_with(role.name()));
        let attributes = &span.context("each role has a span")?.attributes;
        assert_eq!(attributes["service.name"], format!("coppice-{role}"));
        assert_eq!(attributes["request_id"], request_id);
        let log = log(t.node(&attributes["service.instance.id"])?)?;
        assert!(log.iter().any(|it| it["request_id"] == request_id && it["trace_id"] == suspend));
        assert!(is_discreet(&Value::from(log).to_string()));
    }

    // A receiver that hangs holds up neither a request nor a stop.
    collector.stall();
    guest.sh("true").await?;
    let gave_up =
        async || Ok(other.http_get("/metrics")?.1.contains(r#"spans_total{outcome="failed"}"#));
    until("the worker to give spans up", gave_up).await?;
    for node in running(t) {
        retry_request(async || guest.run("true").await).await?;
        node.restart_with(&[]).await?;
    }
    Ok(())
}

fn running(t: &Fleet) -> Vec<&Node> {
    t.nodes().iter().filter(|node| node.process().is_ok()).collect()
}

/// Acts on the sandbox as part of a trace, with those flags, and returns the request's id.
async fn post(t: &Fleet, verb: &str, body: &Value, trace: Option<(&str, &str)>) -> Result<String> {
    let url = format!("{}/v1/sandboxes/{PRIVATE}/{verb}", t.url());
    let mut request = reqwest::Client::new().post(url).bearer_auth(t.key());
    if let Some((trace, flags)) = trace {
        request = request.header("traceparent", format!("00-{trace}-{CLIENTS_SPAN}-{flags}"));
    }
    let response = if body.is_null() { request } else { request.json(body) }.send().await?;
    let id = response.headers()["x-request-id"].to_str()?.to_owned();
    anyhow::ensure!(response.status().is_success(), "{verb}: {}", response.text().await?);
    Ok(id)
}

/// For each span that descends from `root`, the names on the way down to it.
fn ancestries(spans: &[Span], trace: &str, root: &str) -> Vec<String> {
    let children = spans.iter().filter(|span| span.trace == trace && span.parent == root);
    let below = |span: &Span| {
        let name = span.name.trim_start_matches("gateway POST /v1/sandboxes/{sandbox}/");
        let lower = ancestries(spans, trace, &span.id).into_iter();
        Vec::from_iter(lower.map(|rest| format!("{name} > {rest}")).chain([name.to_owned()]))
    };
    children.flat_map(below).collect()
}

/// Every line since its last start, each of which must be JSON.
fn log(node: &Node) -> Result<Vec<Value>> {
    let text = fs::read_to_string(node.log())?;
    let lines = text.rsplit("--- starting ---\n").next().unwrap_or_default().split_inclusive('\n');
    let read = |line: &str| serde_json::from_str(line).with_context(|| line.to_owned());
    lines.filter(|line| line.ends_with('\n')).map(read).collect()
}
