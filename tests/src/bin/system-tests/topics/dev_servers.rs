//! Vite with no settings of its own, in a real browser. Vite accepts every name under `localhost`,
//! so the test starts a `coppice dev` with another domain.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::Path,
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result};
use coppice_client::api::{CreatePortUrl, CreateSandbox, RunCommand, UpdateSandbox};
use coppice_proto::cluster::E2B_BASE_TEMPLATE;
use coppice_tests::{Dev, DevOptions, Guest, Server, Settings};
use reqwest::Method;
use tempfile::TempDir;

use crate::{
    browser::Browser,
    fixtures::{assert_mentions, read_until},
    test_env::TestEnv,
};

cases! {
    vite_hot_reloads_on_any_domain_and_behind_a_customers_proxy.alone().full().qemu_only(),
}

/// The browser is told where this leads, so nothing listens on its port.
const DOMAIN: &str = "ports.test:8080";
const PORT: u16 = 5173;
const PAGE: &str = r#"<!doctype html><script type="module" src="/main.js"></script>"#;
/// Only a page that was not loaded again still knows the first word.
const MAIN: &str = r#"
import { word } from "./word.js";
const first = word;
import.meta.hot.accept("./word.js", (next) => console.log(`${first} became ${next.word}`));
console.log(`loaded ${first}`);
"#;

async fn vite_hot_reloads_on_any_domain_and_behind_a_customers_proxy(_: &TestEnv) -> Result<()> {
    let options = DevOptions::default().seeded().flag("--port-domain", format!("http://{DOMAIN}"));
    let dev = Dev::start(options).await?;
    let outcome = visit_vite(&dev).await.with_context(|| dev.log_tail());
    outcome.and(dev.close().await)
}

async fn visit_vite(dev: &Arc<Dev>) -> Result<()> {
    let request = CreateSandbox::default().template(E2B_BASE_TEMPLATE).checkpoint_s(None);
    let (api, guest) = (dev.api(), dev.create(&request).await?);
    start_vite(&guest).await?;
    let link = api.port_url(&guest, PORT, &CreatePortUrl::default()).await?;
    let host = format!("{PORT}-{}.{DOMAIN}", guest.id());

    let plain = dev.anonymous(Method::GET, "/").header("host", &host);
    let refusal = plain.header("coppice-port-token", &link.token).send().await?;
    assert_eq!(refusal.status(), 403);
    assert_mentions(&refusal.text().await?, "allowedHosts");

    api.update_sandbox(&guest, &UpdateSandbox::default().rewrite_host(true)).await?;
    let gateway = api.url().socket_addrs(|| None)?[0];
    let direct = Browser::open(&link.url, &format!("MAP *.ports.test {gateway}"))?;
    hot_reload(&guest, direct, "one", "two").await?;

    let (dir, listener) = (TempDir::new()?, TcpListener::bind("127.0.0.1:0")?);
    let rule = format!("MAP preview.customer.test {}", listener.local_addr()?);
    let proxy = start_proxy(dir.path(), listener, gateway, &host)?;
    let url = format!("http://preview.customer.test:8000/?coppice_token={}", link.token);
    let reloaded = hot_reload(&guest, Browser::open(&url, &rule)?, "two", "three").await;
    reloaded.with_context(|| proxy.log_tail())
}

async fn start_vite(guest: &Guest) -> Result<()> {
    let installed = Settings::get().vite.as_deref();
    let installed =
        installed.context("COPPICE_TEST_VITE is not set; `cargo xtask system --full` sets it")?;
    let mut tar = tar::Builder::new(Vec::new());
    tar.follow_symlinks(false);
    tar.append_dir_all("node_modules", installed.join("node_modules"))?;
    guest.api().write_archive(guest, "/srv/app", tar.into_inner()?).await?;
    guest.write("/srv/app/index.html", PAGE.as_bytes()).await?;
    guest.write("/srv/app/main.js", MAIN.as_bytes()).await?;
    set_word(guest, "one").await?;
    let command = RunCommand::shell("exec node_modules/.bin/vite 2>&1").cwd("/srv/app");
    let vite = guest.api().start(guest, &command).await?;
    read_until(&mut guest.api().events(guest, &vite.id).await?, "ready in").await.map(drop)
}

async fn set_word(guest: &Guest, word: &str) -> Result<()> {
    guest.write("/srv/app/word.js", format!("export const word = {word:?};").as_bytes()).await
}

async fn hot_reload(guest: &Guest, browser: Browser, before: &str, after: &str) -> Result<()> {
    browser.logs(&format!("loaded {before}")).await?;
    browser.logs("[vite] connected.").await?;
    set_word(guest, after).await?;
    browser.logs(&format!("{before} became {after}")).await
}

/// Starts a customer's HAProxy that serves the port at `host`. It adds no token of its own.
fn start_proxy(
    dir: &Path,
    listener: TcpListener,
    gateway: SocketAddr,
    host: &str,
) -> Result<Server> {
    let settings = format!(
        "global
            maxconn 100
            nbthread 1
        listen preview
            bind fd@3
            mode http
            timeout connect 2s
            timeout client 1h
            timeout server 1h
            http-request set-header X-Forwarded-Host %[req.hdr(host)]
            http-request set-header X-Forwarded-Proto http
            http-request set-header Host {host}
            server coppice {gateway}\n"
    );
    let config = dir.join("haproxy.cfg");
    fs::write(&config, settings)?;
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec haproxy -db -f "$0" 3<&0 </dev/null"#]).arg(config);
    command.stdin(OwnedFd::from(listener));
    let proxy = Server::new("haproxy", dir.join("haproxy.log"));
    proxy.start(&mut command)?;
    Ok(proxy)
}
