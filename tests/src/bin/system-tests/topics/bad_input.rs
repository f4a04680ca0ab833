//! Requests that are wrong or too big are refused, by name, and have no effect.

use anyhow::Result;
use coppice_client::{
    Code,
    api::{BranchSandbox, ErrorBody, RunCommand},
};
use coppice_proto::limits;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, RequestBuilder, header::CONTENT_TYPE};
use serde_json::json;

use crate::{
    fixtures::{MIB, assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    only_the_health_checks_need_no_key,
    a_bad_create_names_its_cause_and_makes_nothing,
    what_does_not_exist_is_named,
    a_command_that_cannot_start_says_why,
    oversized_bodies_and_headers_are_refused,
    commands_past_the_limit_are_refused_until_one_ends,
    streams_past_the_limit_are_refused_until_they_close,
}

/// Sends a request that must be refused with this code, and returns the message.
async fn refusal(request: RequestBuilder, code: Code) -> Result<String> {
    let response = request.send().await?;
    let status = response.status().as_u16();
    let error: ErrorBody = response.json().await?;
    assert_eq!((status, &*error.code), (code.http_status(), code.name()), "{error:?}");
    assert!(!error.request_id.is_empty() && !error.message.is_empty(), "{error:?}");
    Ok(error.message)
}

fn create(t: &TestEnv, body: String) -> RequestBuilder {
    t.http(Method::POST, "/v1/sandboxes").header(CONTENT_TYPE, "application/json").body(body)
}

async fn only_the_health_checks_need_no_key(t: &TestEnv) -> Result<()> {
    for path in ["/healthz", "/readyz"] {
        assert_eq!(t.anonymous(Method::GET, path).send().await?.status(), 200);
    }
    for method in [Method::GET, Method::POST, Method::DELETE] {
        let request = || t.anonymous(method.clone(), "/v1/sandboxes");
        refusal(request(), Code::Unauthorized).await?;
        refusal(request().bearer_auth(t.key() + "0"), Code::Unauthorized).await?;
    }
    Ok(())
}

async fn a_bad_create_names_its_cause_and_makes_nothing(t: &TestEnv) -> Result<()> {
    for body in ["{", "[1]", "{} {}", &"[".repeat(10_000)] {
        refusal(create(t, body.into()), Code::InvalidRequest).await?;
    }
    let fields = [
        ("memroy_mib", json!(256)),
        ("memory_mib", json!("lots")),
        ("memory_mib", json!(1)),
        ("memory_mib", json!(u32::MAX)),
        ("vcpus", json!(0)),
        ("vcpus", json!(-1)),
        ("disk_mib", json!(1)),
        ("on_ttl", json!("explode")),
        ("name", json!("../etc")),
        ("env", json!({ "BIG": "x".repeat(limits::ENV_BYTES) })),
    ];
    for (field, value) in fields {
        let mut body = serde_json::to_value(t.small())?;
        body[field] = value;
        assert_mentions(&refusal(create(t, body.to_string()), Code::InvalidRequest).await?, field);
    }
    let labelled = (0..limits::LABELS).fold(t.small(), |it, n| it.label(format!("k{n}"), "v"));
    assert_refused(t.api().create_sandbox(&labelled).await, Code::InvalidRequest);
    assert_eq!(t.api().sandboxes(&t.mine()).await?, []);
    Ok(())
}

async fn what_does_not_exist_is_named(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let errors = [
        assert_refused(api.sandbox("absent").await, Code::NotFound),
        assert_refused(api.suspend("absent").await, Code::NotFound),
        assert_refused(api.run("absent", &RunCommand::shell("true")).await, Code::NotFound),
        assert_refused(api.snapshot("absent").await, Code::NotFound),
        assert_refused(api.create_sandbox(&t.small().template("absent")).await, Code::NotFound),
        assert_refused(api.create_sandbox(&t.copy_of("absent")).await, Code::NotFound),
    ];
    errors.iter().for_each(|error| assert_mentions(&error.message, "absent"));
    refusal(t.http(Method::GET, "/v1/absent"), Code::NotFound).await?;
    refusal(t.http(Method::PUT, "/v1/sandboxes"), Code::MethodNotAllowed).await?;
    for query in ["state=sleepy", "label=lonely", "limit=many"] {
        let list = t.http(Method::GET, &format!("/v1/sandboxes?{query}"));
        refusal(list, Code::InvalidRequest).await?;
    }
    Ok(())
}

async fn a_command_that_cannot_start_says_why(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let requests = [
        (RunCommand::argv(["absent"]), Code::ProgramNotFound, "absent"),
        (RunCommand::argv(["/etc/passwd"]), Code::ProgramNotFound, "/etc/passwd"),
        (RunCommand::shell("true").cwd("/absent"), Code::InvalidRequest, "/absent"),
        (RunCommand::shell("true").user("absent"), Code::InvalidRequest, "absent"),
        (RunCommand::default(), Code::InvalidRequest, "argv"),
    ];
    for (request, code, cause) in requests {
        assert_mentions(&assert_refused(api.run(&guest, &request).await, code).message, cause);
    }
    assert_eq!(api.commands(&guest).await?, []);

    assert_refused(api.command(&guest, "absent").await, Code::NotFound);
    let command = guest.start("cat").await?;
    assert_refused(api.signal(&guest, &command, "LOUD").await, Code::InvalidRequest);
    assert_refused(api.events_after(&guest, &command, "nonsense").await, Code::InvalidRequest);
    for count in [0, limits::BRANCH_COUNT.end() + 1] {
        let request = BranchSandbox::default().count(count);
        assert_refused(api.branch(&guest, &request).await, Code::InvalidRequest);
    }
    Ok(())
}

async fn oversized_bodies_and_headers_are_refused(t: &TestEnv) -> Result<()> {
    // The server may hang up on a request that it will not read, before its answer is taken.
    let is_refused = async |request: RequestBuilder, status: u16| match request.send().await {
        Ok(response) => assert_eq!(response.status(), status),
        Err(error) => assert!(!error.is_connect() && !error.is_builder(), "{error:?}"),
    };
    is_refused(create(t, serde_json::to_string(&t.small())? + &" ".repeat(16 * MIB)), 413).await;
    is_refused(t.http(Method::GET, "/v1/sandboxes").header("filler", "x".repeat(MIB)), 431).await;
    assert_eq!(t.api().sandboxes(&t.mine()).await?, []);
    Ok(())
}

async fn commands_past_the_limit_are_refused_until_one_ends(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let idle = RunCommand::argv(["cat"]).stdin_open(true);
    let starts = stream::iter(0..limits::RUNNING_COMMANDS).map(|_| api.start(&guest, &idle));
    let running: Vec<_> = starts.buffered(4).try_collect().await?;
    assert_refused(guest.run("true").await, Code::LimitExceeded);

    api.close_stdin(&guest, &running[0].id).await?;
    guest.finish(&running[0].id).await?;
    guest.sh("true").await.map(drop)
}

async fn streams_past_the_limit_are_refused_until_they_close(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let command = guest.start("cat").await?;
    let follows = stream::iter(0..limits::OPEN_CALLS).map(|_| api.events(&guest, &command));
    let open: Vec<_> = follows.buffered(8).try_collect().await?;
    assert_refused(api.events(&guest, &command).await, Code::LimitExceeded);

    drop(open);
    coppice_tests::until("room for a command", async || Ok(guest.run("true").await.is_ok())).await
}
