//! The MCP server, through the official clients. Their tests are in `tests/mcp/`.

use anyhow::{Context, Result};
use coppice_tests::{Dev, DevOptions};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::{
    suite::Suite,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    the_python_client_branches_edits_and_undoes.suite(),
    the_typescript_client_uses_both_transports.suite(),
    every_tool_bounds_its_reply_and_explains_its_errors.suite().full(),
    a_model_stays_within_its_flags_its_key_and_its_network.suite().isolated().full(),
    a_gateways_settings_bound_its_models.alone().qemu_only().full(),
}

const SUITES: &str = "tests/mcp";
const ORIGIN: &str = "http://app.test";

async fn the_python_client_branches_edits_and_undoes(t: &TestEnv) -> Result<()> {
    Suite::pytest(SUITES, &["test_session.py"])?.run(t).await
}

async fn the_typescript_client_uses_both_transports(t: &TestEnv) -> Result<()> {
    Suite::node_test(SUITES, &["client.test.ts"])?.run(t).await
}

async fn every_tool_bounds_its_reply_and_explains_its_errors(t: &TestEnv) -> Result<()> {
    Suite::pytest(SUITES, &["test_tools.py"])?.run(t).await
}

async fn a_model_stays_within_its_flags_its_key_and_its_network(t: &TestEnv) -> Result<()> {
    Suite::pytest(SUITES, &["test_limits.py"])?.run(t).await
}

async fn a_gateways_settings_bound_its_models(_: &TestEnv) -> Result<()> {
    let options = DevOptions::default()
        .seeded()
        .flag("--allowed-origin", ORIGIN)
        .flag("--mcp-memory", MEMORY_MIB.to_string())
        .flag("--mcp-max-sandboxes", "1")
        .flag("--mcp-ttl", "20m")
        .flag("--mcp-retain", "2h")
        .flag("--mcp-template", "base")
        .flag("--mcp-disable-tool", "delete_sandbox");
    let dev = Dev::start(options).await?;
    let outcome = check_settings(&dev).await.with_context(|| dev.log_tail());
    outcome.and(dev.close().await)?;

    let dev = Dev::start(DevOptions::default().seeded().flag("--mcp", "false")).await?;
    let status = post(&dev).send().await.map(|response| response.status());
    dev.close().await?;
    assert_eq!(status?, 404);
    Ok(())
}

async fn check_settings(dev: &Dev) -> Result<()> {
    let created = call(dev, "create_sandbox", json!({})).await?;
    let (_, rest) = created.split_once("Created sandbox ").context(created.clone())?;
    let sandbox = dev.api().sandbox(rest.split('.').next().unwrap_or(rest)).await?;
    assert_eq!(sandbox.memory_mib, MEMORY_MIB);
    assert_eq!((sandbox.ttl_s, sandbox.retain_s), (Some(1200), Some(7200)));
    for (tool, arguments, refusal) in [
        ("create_sandbox", json!({}), "limit of 1"),
        ("create_sandbox", json!({"template": "interpreter"}), "these templates: base"),
        ("delete_sandbox", json!({"sandbox": sandbox.id}), "turned off"),
    ] {
        let reply = call(dev, tool, arguments).await?;
        assert!(reply.contains(refusal), "{reply}");
    }
    Ok(())
}

/// Calls a tool as a page of the allowed origin would, and returns the whole response.
async fn call(dev: &Dev, tool: &str, arguments: Value) -> Result<String> {
    let params = json!({"name": tool, "arguments": arguments});
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let response = post(dev).header("origin", ORIGIN).json(&message).send().await?;
    assert_eq!(response.headers()["access-control-allow-origin"], ORIGIN);
    Ok(response.text().await?)
}

fn post(dev: &Dev) -> RequestBuilder {
    dev.http(reqwest::Method::POST, "/mcp").header("accept", "application/json, text/event-stream")
}
