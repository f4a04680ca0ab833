//! Narrow keys on both fronts, and the origins that may use them from a browser.

use std::{io, sync::Arc};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client,
    api::{CreateSandbox, RunCommand, SandboxState, UpdateSandbox},
};
use coppice_tests::{Dev, DevOptions, within};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    browser::Browser,
    fixtures::assert_mentions,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_limited_key_finds_nothing_else_on_any_route_and_cannot_widen_itself,
    a_key_that_only_reads_sees_no_variable_gets_no_token_and_wakes_nothing,
    a_limited_key_and_its_token_get_only_what_it_was_granted_of_volumes,
    only_pages_of_an_allowed_origin_can_call_the_api.alone().full().qemu_only(),
}

/// Sends requests with one API key, to either front.
struct KeyHolder<'a> {
    dev: &'a Dev,
    secret: String,
}

impl<'a> KeyHolder<'a> {
    fn admin(dev: &'a Dev) -> Self {
        Self { dev, secret: dev.key() }
    }

    async fn child(&self, grant: Value) -> Result<Self> {
        let key = self.expect(201, "POST /v1/keys", grant).await?;
        Ok(Self { dev: self.dev, secret: text(&key["secret"])?.into() })
    }

    fn client(&self) -> Result<Client> {
        Ok(Client::new(self.dev.api().url().as_str(), &*self.secret)?)
    }

    /// A request such as `GET /v1/sandboxes`.
    fn request(&self, line: &str) -> Result<RequestBuilder> {
        let (method, path) = line.split_once(' ').context("the line has no method")?;
        Ok(self.dev.anonymous(method.parse()?, path).bearer_auth(&self.secret))
    }

    /// Checks the answer's status, and returns its body, which is a string unless it is JSON.
    async fn expect(&self, status: u16, line: &str, body: Value) -> Result<Value> {
        let request = self.request(line)?;
        let answer = if body.is_null() { request } else { request.json(&body) }.send().await?;
        let (got, body) = (answer.status(), answer.text().await?);
        ensure!(got == status, "{line} answered {got}, not {status}: {body}");
        Ok(serde_json::from_str(&body).unwrap_or(Value::String(body)))
    }

    async fn get(&self, status: u16, path: &str) -> Result<Value> {
        self.expect(status, &format!("GET {path}"), Value::Null).await
    }
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("{value} is not text"))
}

/// One field of each item in a list.
fn column<'a>(items: &'a Value, field: &str) -> Vec<&'a str> {
    items.as_array().into_iter().flatten().filter_map(|item| item[field].as_str()).collect()
}

async fn a_limited_key_finds_nothing_else_on_any_route_and_cannot_widen_itself(
    t: &TestEnv,
) -> Result<()> {
    let (admin, mut labels) = (KeyHolder::admin(t), t.mine().labels);
    labels.insert("team".into(), "a".into());
    let team = admin.child(json!({"scopes": ["manage"], "labels": labels, "ttl_s": 3600})).await?;
    // The key's labels are added to what it creates.
    let request = CreateSandbox::default().memory_mib(MEMORY_MIB).checkpoint_s(None);
    let client = team.client()?;
    let (own, other) = tokio::join!(client.create_sandbox(&request), t.sandbox());
    let (own, other) = (t.guest(&own?.id), other?);
    let (id, other_id, snapshot) = (own.id(), other.id(), other.snapshot().await?.id);
    let visitor = team.child(json!({"scopes": ["use"], "sandbox": id})).await?;
    let single = team.child(json!({"scopes": ["manage"], "sandbox": id})).await?;

    for key in [&team, &single] {
        assert_hidden_on_every_route(key, other_id, &snapshot).await?;
        assert_eq!(column(&key.get(200, "/v1/sandboxes").await?["items"], "id"), [id]);
        assert_eq!(column(&key.get(200, "/v2/sandboxes").await?, "sandboxID"), [id]);
        assert_eq!(key.get(200, "/v1/snapshots").await?["items"], json!([]));
        assert_eq!(key.get(200, "/snapshots").await?, json!([]));
    }

    let sandbox = format!("/v1/sandboxes/{id}");
    let credential = json!({"host": "a.test", "header": "x-key", "value": "${secret.deploy}"});
    let policy = json!({"allow": ["a.test"], "credentials": [credential]});
    let rules = json!({"a.test": [{"transform": {"headers": {"x-key": "${e2b.secrets.deploy}"}}}]});
    for (status, line, body) in [
        (403, format!("PATCH {sandbox}"), json!({"labels": {"team": "b"}})),
        (403, format!("PATCH {sandbox}"), json!({"labels": null})),
        (403, format!("POST {sandbox}/branch"), json!({"labels": {"team": "b"}})),
        (404, format!("POST {sandbox}/branch"), json!({"snapshot": snapshot})),
        (404, format!("POST {sandbox}/rollback"), json!({"snapshot": snapshot})),
        (404, format!("GET {sandbox}/diff?from={other_id}"), Value::Null),
        (404, format!("GET {sandbox}/patch?from={snapshot}"), Value::Null),
        (403, format!("PUT {sandbox}/network"), policy.clone()),
        (403, format!("PUT /sandboxes/{id}/network"), json!({"rules": rules})),
        (403, "POST /v1/sandboxes".into(), json!({"labels": {"team": "b"}})),
        (403, "POST /v1/sandboxes".into(), json!({"network": policy})),
        (404, "POST /v1/sandboxes".into(), json!({"snapshot": snapshot})),
        (404, "POST /v2/sandboxes".into(), json!({"templateID": snapshot})),
        (403, "POST /v1/templates/copy/builds".into(), json!({"snapshot": snapshot})),
        (404, "POST /v1/keys".into(), json!({"sandbox": other_id})),
    ] {
        team.expect(status, &line, body).await?;
    }
    single.expect(403, &format!("POST {sandbox}/branch"), json!({})).await?;
    single.expect(403, &format!("POST /sandboxes/{id}/fork"), json!({})).await?;
    visitor.expect(403, &format!("DELETE {sandbox}"), Value::Null).await?;

    // The visitor runs a command, and holds a token and a stream until the sandbox changes team.
    let command = visitor.client()?.start(id, &RunCommand::argv(["sleep", "3600"])).await?;
    let follow = visitor.request(&format!("GET {sandbox}/commands/{}/events", command.id))?;
    let stream = follow.send().await?.error_for_status()?;
    let handle =
        visitor.expect(200, &format!("POST /v2/sandboxes/{id}/connect"), json!({})).await?;
    let token = text(&handle["envdAccessToken"])?;
    let variables = || {
        let request = t.anonymous(Method::GET, "/envs").header("e2b-sandbox-id", id);
        request.header("x-access-token", token).send()
    };
    assert_eq!(variables().await?.status(), 200);
    t.api().update_sandbox(id, &UpdateSandbox::default().label("team", "b")).await?;
    assert!(within(30, "the stream's end", stream.bytes()).await?.is_err());
    assert_eq!(variables().await?.status(), 401);
    visitor.get(404, &sandbox).await?;

    let deleted = team.expect(200, "DELETE /v1/sandboxes?state=running", Value::Null).await?;
    assert_eq!(deleted["items"], json!([]));
    assert_eq!(other.record().await?.state, SandboxState::Running);
    Ok(t.api().delete_snapshot(&snapshot).await?)
}

/// Calls each route that names a sandbox or a snapshot. The native ones come from the OpenAPI
/// document, so a new one is covered as soon as it is added.
async fn assert_hidden_on_every_route(
    key: &KeyHolder<'_>,
    sandbox: &str,
    snapshot: &str,
) -> Result<()> {
    let mut lines = Vec::from(E2B_ROUTES.map(String::from));
    lines.extend(routes_with(key, "{sandbox}").await?);
    lines.extend(routes_with(key, "{snapshot}").await?);
    for line in lines {
        let (query, body) = sample_request(&line);
        let line = line.replace("{sandbox}", sandbox).replace("{snapshot}", snapshot);
        let line = line.replace("{command}", "start").replace("{port}", "80");
        let mut request = key.request(&format!("{line}{query}"))?;
        if line.ends_with("/tunnel") {
            request = request.header("connection", "upgrade").header("upgrade", "websocket");
            request = request.header("sec-websocket-version", 13);
            request = request.header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
        }
        let answer = if body.is_null() { request } else { request.json(&body) }.send().await?;
        let (status, error) = (answer.status(), answer.text().await?);
        let is_missing = ["no sandbox", "snapshot"].iter().any(|words| error.contains(words));
        ensure!(status == 404 && is_missing, "{line} answered {status}: {error}");
    }
    Ok(())
}

/// The native routes that have this parameter, as in `GET /v1/sandboxes/{sandbox}`.
async fn routes_with(key: &KeyHolder<'_>, parameter: &str) -> Result<Vec<String>> {
    let document = key.get(200, "/v1/openapi.json").await?;
    let paths = document["paths"].as_object().context("the document has no paths")?;
    let mut lines = Vec::new();
    for (path, calls) in paths.iter().filter(|(path, _)| path.contains(parameter)) {
        let methods = calls.as_object().into_iter().flat_map(|calls| calls.keys());
        lines.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    ensure!(!lines.is_empty(), "no route has {parameter}");
    Ok(lines)
}

const E2B_ROUTES: [&str; 13] = [
    "GET /sandboxes/{sandbox}",
    "DELETE /sandboxes/{sandbox}",
    "PUT /sandboxes/{sandbox}/network",
    "PUT /sandboxes/{sandbox}/paused-retention",
    "POST /sandboxes/{sandbox}/timeout",
    "POST /sandboxes/{sandbox}/pause",
    "POST /v2/sandboxes/{sandbox}/connect",
    "POST /sandboxes/{sandbox}/fork",
    "POST /sandboxes/{sandbox}/snapshots",
    "GET /sandboxes/{sandbox}/metrics",
    "GET /v2/sandboxes/{sandbox}/logs",
    "GET /templates/aliases/{snapshot}",
    "DELETE /templates/{snapshot}",
];

/// The query and the body with which a route gets as far as looking up what it names.
fn sample_request(line: &str) -> (&'static str, Value) {
    let body = match line.rsplit('/').next().unwrap_or_default() {
        "files" | "archive" | "stat" | "list" | "watch" => return ("?path=/a", Value::Null),
        "commands" if line.starts_with("POST") => json!({"command": "true"}),
        "signal" => json!({"signal": 15}),
        "resize" => json!({"cols": 80, "rows": 24}),
        "mkdir" => json!({"path": "/a"}),
        "move" => json!({"source": "/a", "destination": "/b"}),
        "versions" if line.starts_with("POST") => json!({"name": "v2"}),
        "rollback" if line.contains("{volume}") => json!({"version": "v1"}),
        "rollback" => json!({"snapshot": "any"}),
        "timeout" => json!({"timeout": 60}),
        _ => Value::Null,
    };
    ("", body)
}

async fn a_key_that_only_reads_sees_no_variable_gets_no_token_and_wakes_nothing(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.create(&t.small().env("TOKEN", "hunter2")).await?;
    let (id, admin) = (guest.id(), KeyHolder::admin(t));
    let reader = admin.child(json!({"scopes": ["read"], "ttl_s": 3600})).await?;
    let user = admin.child(json!({"scopes": ["use"], "sandbox": id, "ttl_s": 3600})).await?;
    let sandbox = format!("/v1/sandboxes/{id}");
    let script = "sleep 3600 &>/dev/null & ln -s /proc/$! /srv/process; cd /srv; \
                  printf seen | tee note; ln -s note link";
    let command = guest.start(script).await?;
    guest.finish(&command).await?;

    assert_eq!(reader.get(200, &sandbox).await?["env"], json!({"TOKEN": ""}));
    let detail = reader.get(200, &format!("/sandboxes/{id}")).await?;
    assert_eq!((text(&detail["sandboxID"])?, detail.get("envdAccessToken")), (id, None));
    assert_eq!(reader.get(200, &format!("{sandbox}/files?path=/srv/link")).await?, "seen");
    let output = reader.get(200, &format!("{sandbox}/commands/{command}/events")).await?;
    assert_mentions(text(&output)?, r#"{"text":"seen"}"#);
    for path in ["/v1/sandboxes", &format!("{sandbox}/commands"), &format!("/sandboxes/{id}/logs")]
    {
        ensure!(!reader.get(200, path).await?.to_string().contains("hunter2"), "{path} shows it");
    }
    let environ = format!("{sandbox}/files?path=/srv/process/environ");
    assert_mentions(text(&user.get(200, &environ).await?)?, "TOKEN=hunter2");
    reader.get(403, &environ).await?;
    for target in ["files?path=/dev/fd/../environ", "archive?path=/"] {
        reader.get(403, &format!("{sandbox}/{target}")).await?;
    }
    for path in [format!("{sandbox}/ports/80/url"), format!("/v2/sandboxes/{id}/connect")] {
        reader.expect(403, &format!("POST {path}"), json!({})).await?;
    }

    // After E2B's pause, a request wakes the sandbox.
    admin.expect(204, &format!("POST /sandboxes/{id}/pause"), json!({})).await?;
    let note = format!("{sandbox}/files?path=/srv/note");
    assert_eq!(reader.get(200, &note).await?, "seen");
    let commands = reader.get(200, &format!("{sandbox}/commands")).await?;
    assert!(column(&commands["items"], "id").contains(&command.as_str()));
    assert_eq!(guest.record().await?.state, SandboxState::Suspended);
    user.expect(201, &format!("POST /v2/sandboxes/{id}/connect"), json!({})).await?;
    assert_eq!(guest.record().await?.state, SandboxState::Running);
    Ok(())
}

async fn a_limited_key_and_its_token_get_only_what_it_was_granted_of_volumes(
    t: &TestEnv,
) -> Result<()> {
    let (admin, mut ids) = (KeyHolder::admin(t), Vec::new());
    for _ in 0..2 {
        let name = format!("scopes-{:x}", rand::random::<u32>());
        let volume = admin.expect(201, "POST /v1/volumes", json!({"name": name})).await?;
        let id = text(&volume["id"])?;
        admin.expect(204, &format!("PUT /v1/volumes/{id}/files?path=/a"), json!(1)).await?;
        admin
            .expect(201, &format!("POST /v1/volumes/{id}/versions"), json!({"name": "v1"}))
            .await?;
        ids.push(id.to_owned());
    }
    let (granted, hidden) = (&*ids[0], &*ids[1]);
    let volumes = [format!("{granted}:ro")];
    let key = admin.child(json!({"volumes": volumes, "ttl_s": 3600})).await?;

    for line in routes_with(&key, "{volume}").await? {
        let (query, body) = sample_request(&line);
        let line = line.replace("{version}", "v1") + query;
        key.expect(404, &line.replace("{volume}", hidden), body.clone()).await?;
        if !line.starts_with("GET") {
            key.expect(403, &line.replace("{volume}", granted), body).await?;
        }
    }
    assert_eq!(column(&key.get(200, "/v1/volumes").await?["items"], "id"), [granted]);
    assert_eq!(column(&key.get(200, "/volumes").await?, "volumeID"), [granted]);
    assert_eq!(key.get(200, &format!("/v1/volumes/{granted}@v1/files?path=/a")).await?, 1);
    key.expect(403, "POST /v1/volumes", json!({"name": "copy", "from": granted})).await?;
    for (status, volume) in [(404, hidden), (403, granted)] {
        let mounts = json!([{"volume": volume, "path": "/data"}]);
        key.expect(status, "POST /v1/sandboxes", json!({"volumes": mounts})).await?;
        key.expect(status, "POST /v1/keys", json!({"volumes": [volume]})).await?;
    }

    key.get(404, &format!("/volumes/{hidden}")).await?;
    let view = key.get(200, &format!("/volumes/{granted}")).await?;
    let token = KeyHolder { dev: t, secret: text(&view["token"])?.into() };
    assert_eq!(token.get(200, &format!("/volumecontent/{granted}/file?path=/a")).await?, 1);
    token.expect(403, &format!("PUT /volumecontent/{granted}/file?path=/b"), json!(2)).await?;
    token.get(401, &format!("/volumecontent/{hidden}/file?path=/a")).await?;
    for id in &ids {
        t.api().delete_volume(id).await?;
    }
    Ok(())
}

/// The browser is told where these names lead.
const ALLOWED: &str = "http://app.test";
const OTHER: &str = "http://other.test";
const API: &str = "http://api.test";

/// Makes a directory that is named after its own host, and then tries E2B's front and a refusal.
const PAGE: &str = r#"<!doctype html><script type="module">
const { api, id, key } = SETTINGS;
const call = (method, path, body) => fetch(api + path, {
  method,
  headers: { authorization: `Bearer ${key}`, "content-type": "application/json" },
  body: body && JSON.stringify(body),
});
try {
  const command = `mkdir /srv/${location.hostname} && echo made`;
  const run = await call("POST", `/v1/sandboxes/${id}/commands`, { command, wait_s: 60 });
  const detail = await fetch(`${api}/sandboxes/${id}`, { headers: { "x-api-key": key } });
  const refusal = await call("DELETE", `/v1/sandboxes/${id}`);
  const hasId = refusal.headers.get("x-request-id") === (await refusal.json()).request_id;
  console.log(`${(await run.json()).stdout.trim()} ${detail.status} ${refusal.status} ${hasId}`);
} catch (error) {
  console.log(`stopped by a ${error.name}`);
}
</script>"#;

async fn only_pages_of_an_allowed_origin_can_call_the_api(_: &TestEnv) -> Result<()> {
    let dev = Dev::start(DevOptions::default().seeded().flag("--allowed-origin", ALLOWED)).await?;
    let outcome = visit_both_origins(&dev).await.with_context(|| dev.log_tail());
    outcome.and(dev.close().await)
}

async fn visit_both_origins(dev: &Arc<Dev>) -> Result<()> {
    let request = CreateSandbox::default().memory_mib(MEMORY_MIB).checkpoint_s(None);
    let guest = dev.create(&request).await?;
    let grant = json!({"scopes": ["use"], "sandbox": guest.id(), "ttl_s": 3600});
    let key = KeyHolder::admin(dev).child(grant).await?.secret;
    let settings = json!({"api": API, "id": guest.id(), "key": key});
    let page = PAGE.replace("SETTINGS", &settings.to_string());

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let gateway = dev.api().url().socket_addrs(|| None)?[0];
    let rules = format!("MAP api.test {gateway}, MAP *.test {}", listener.local_addr()?);
    let visits = async {
        Browser::open(ALLOWED, &rules)?.logs("made 200 403 true").await?;
        let other = Browser::open(OTHER, &rules)?;
        other.logs("blocked by CORS policy").await?;
        other.logs("stopped by a TypeError").await
    };
    tokio::select! {
        visited = visits => visited?,
        failed = serve_page(listener, page) => failed?,
    }
    assert_eq!(guest.sh("ls /srv").await?.trim(), "app.test");
    Ok(())
}

/// Answers every request with the page, until it is dropped.
async fn serve_page(listener: TcpListener, page: String) -> Result<()> {
    let answer = format!("HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{page}");
    // A browser opens connections on which it may never send a request.
    let mut connections = JoinSet::new();
    loop {
        connections.spawn(respond(listener.accept().await?.0, answer.clone()));
    }
}

async fn respond(socket: TcpStream, answer: String) -> io::Result<()> {
    let mut lines = BufReader::new(socket).lines();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    lines.into_inner().write_all(answer.as_bytes()).await
}
