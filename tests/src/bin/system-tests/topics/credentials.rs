//! The gateway puts secrets in a guest's requests, and they are nowhere else.

use std::{fs, os::unix::fs::FileExt, process::Stdio};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use coppice_client::{
    Code,
    api::{Credential, Network, SetSecret},
};
use coppice_tests::{Guest, host};
use futures::TryStreamExt;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::{
    egress::{A, B, allowing, curl},
    fixtures::{MIB, assert_mentions, assert_refused},
    search::Search,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_credential_goes_only_to_its_host_and_only_over_https.isolated(),
    rotation_and_deletion_reach_a_running_sandbox_before_they_answer.isolated(),
    a_secret_is_never_shown_and_cannot_add_a_header_or_stray.isolated(),
    a_private_repository_is_cloned_with_a_token_that_is_nowhere_to_be_found.isolated(),
    the_command_line_sets_secrets_and_policies_and_lists_what_was_reached.isolated(),
}

fn token() -> String {
    format!("token-{:032x}", rand::random::<u128>())
}

fn bearer(host: &str) -> Credential {
    Credential::header(host, "Authorization", "Bearer ${secret.KEY}")
}

/// The `Authorization` of each request that the server got from one run of curl.
async fn sent(t: &TestEnv, guest: &Guest, arguments: &str) -> Result<Vec<String>> {
    assert_eq!(curl(guest, arguments).await?.0, "200", "{arguments}");
    let requests = t.internet().requests().into_iter();
    Ok(requests.map(|request| request.authorization.unwrap_or_default()).collect())
}

async fn a_credential_goes_only_to_its_host_and_only_over_https(t: &TestEnv) -> Result<()> {
    t.api().set_secret("KEY", &SetSecret::new("one", ["*.example.test"])).await?;
    let guest = t.sandbox_with(allowing([A, B]).credential(bearer(A))).await?;
    let own = "-H 'Authorization: own'";
    assert_eq!(sent(t, &guest, &format!("{own} https://{A}")).await?, ["Bearer one"]);
    assert_eq!(sent(t, &guest, &format!("{own} http://{A}")).await?, ["own"]);
    let redirected = format!("--location-trusted https://{A}/redirect");
    assert_eq!(sent(t, &guest, &redirected).await?, ["Bearer one", ""]);

    t.api().set_network(&guest, &allowing([A]).credential(bearer(A).path_prefix("/v1"))).await?;
    let paths = format!("--path-as-is https://{A}/v1/x https://{A}/v2 https://{A}/v1/../v2");
    assert_eq!(sent(t, &guest, &paths).await?, ["Bearer one", "", ""]);

    // It grants no access.
    t.api().set_network(&guest, &Network::default().credential(bearer(A))).await?;
    t.assert_blocked(&guest, &format!("https://{A}"), "000").await.map(drop)
}

async fn rotation_and_deletion_reach_a_running_sandbox_before_they_answer(
    t: &TestEnv,
) -> Result<()> {
    let set = async |value| t.api().set_secret("KEY", &SetSecret::new(value, [A])).await;
    set("one").await?;
    let guest = t.sandbox_with(allowing([A]).credential(bearer(A))).await?;
    let url = format!("https://{A}");
    assert_eq!(sent(t, &guest, &url).await?, ["Bearer one"]);
    set("two").await?;
    assert_eq!(sent(t, &guest, &url).await?, ["Bearer two"]);
    t.api().delete_secret("KEY").await?;
    assert_mentions(&t.assert_blocked(&guest, &url, "403").await?, "`KEY`, which does not exist");

    guest.suspend().await?;
    set("three").await?;
    guest.resume().await?;
    assert_eq!(sent(t, &guest, &url).await?, ["Bearer three"]);
    Ok(())
}

async fn a_secret_is_never_shown_and_cannot_add_a_header_or_stray(t: &TestEnv) -> Result<()> {
    for value in [json!("73519\r\nX-More: 1"), json!(73519), json!("73519".repeat(2000))] {
        let put = t.http(Method::PUT, "/v1/secrets/KEY");
        let response = put.json(&json!({"value": value, "hosts": [A]})).send().await?;
        assert_eq!(response.status(), 400);
        let message = response.json::<Value>().await?["message"].to_string();
        assert!(message.contains("`value`") && !message.contains("73519"), "{message}");
    }
    let create = async |host| {
        let network = allowing([A, B]).credential(bearer(host));
        t.api().create_sandbox(&t.small().network(network)).await
    };
    assert_mentions(
        &assert_refused(create(A).await, Code::InvalidRequest).message,
        "no secret `KEY`",
    );
    let token = token();
    t.api().set_secret("KEY", &SetSecret::new(&token, [A])).await?;
    assert_mentions(
        &assert_refused(create(B).await, Code::InvalidRequest).message,
        "may not go to",
    );
    create(A).await?;
    for route in ["/v1/secrets", "/v1/sandboxes"] {
        let shown = t.http(Method::GET, route).send().await?.text().await?;
        assert!(shown.contains("KEY") && !shown.contains(&token), "{shown}");
    }
    assert_refused(t.api().delete_secret("OTHER").await, Code::NotFound);
    Ok(())
}

impl Search<'_> {
    /// Reads all of a guest's memory, out of its VMM.
    fn feed_memory(&mut self, guest: &Guest) -> Result<()> {
        let (vmm, size) = (guest.vm()?.vmm()?, u64::from(MEMORY_MIB) << 20);
        let maps = fs::read_to_string(vmm.path("maps"))?;
        let start = maps.lines().filter(|line| line.contains(" /")).find_map(|line| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
            start.filter(|start| end == Some(start + size))
        });
        let start = start.with_context(|| format!("no mapping is the guest's memory: {maps}"))?;
        let (memory, mut piece) = (fs::File::open(vmm.path("mem"))?, vec![0; MIB]);
        for offset in (start..start + size).step_by(MIB) {
            memory.read_exact_at(&mut piece, offset)?;
            self.feed(&piece);
        }
        Ok(())
    }
}

async fn a_private_repository_is_cloned_with_a_token_that_is_nowhere_to_be_found(
    t: &TestEnv,
) -> Result<()> {
    let (token, content) = (token(), token().replace("token", "content"));
    let repository = format!(
        "printf {token} >password; rm -rf repo; git init -q repo; cd repo; echo {content} >file
        git add file; git -c user.name=n -c user.email=e -c commit.gpgsign=false commit -qm first"
    );
    t.internet().publish(&repository).await?;
    let guest = t.sandbox_with(allowing([A])).await?;
    let clone = format!("GIT_TERMINAL_PROMPT=0 git clone -q https://{A}/git work && cat work/file");
    assert_eq!(guest.run(&clone).await?.exit_code, Some(128));

    t.api().set_secret("KEY", &SetSecret::new(&token, [A])).await?;
    let network = allowing([A]).credential(Credential::basic(A, "git", "${secret.KEY}"));
    t.api().set_network(&guest, &network).await?;
    assert_eq!(guest.sh(&clone).await?, content);

    // What the guest did get shows that each search can find something.
    let words = [content.clone(), STANDARD.encode(format!("git:{token}")), token];
    t.api().pause(&guest).await?;
    let mut memory = Search::new(&words);
    memory.feed_memory(&guest)?;
    assert_eq!(memory.found, [&content]);

    let (mut disk, snapshot) = (Search::new(&words), guest.snapshot().await?);
    let mut download = t.api().export_disk(&snapshot.id).await?;
    while let Some(piece) = download.try_next().await? {
        disk.feed(&piece);
    }
    assert_eq!(disk.found, [&content]);

    let words = ["${secret.KEY}".to_owned(), words[1].clone(), words[2].clone()];
    let mut records = Search::new(&words);
    let logs = [t.log(), t.path("worker/egress.log"), t.path("worker/pager.log")];
    for file in host::files_under(&t.path("scheduler")).into_iter().chain(logs) {
        records.feed(&fs::read(&file).with_context(|| format!("reading {}", file.display()))?);
    }
    records.feed(&serde_json::to_vec(&t.api().network_log(&guest).await?)?);
    assert_eq!(records.found, [&words[0]]);
    Ok(())
}

async fn the_command_line_sets_secrets_and_policies_and_lists_what_was_reached(
    t: &TestEnv,
) -> Result<()> {
    let coppice = async |arguments: &[&str]| {
        let output = t.cli(arguments).output().await?;
        ensure!(output.status.success(), "{arguments:?}: {output:?}");
        Ok(String::from_utf8(output.stdout)?)
    };
    let mut set = t.cli(&["secret", "set", "KEY", "--host", A]).stdin(Stdio::piped()).spawn()?;
    set.stdin.take().context("it has no input")?.write_all(b"one\n").await?;
    assert!(set.wait().await?.success());
    assert_mentions(&coppice(&["secret", "ls"]).await?, A);

    let (credential, url) =
        (format!("{A}=Authorization: Bearer ${{secret.KEY}}"), format!("https://{A}"));
    let memory = MEMORY_MIB.to_string();
    let run = ["run", "--memory", &memory, "--allow", A, "--credential", &credential];
    assert_eq!(coppice(&[&run[..], &["--", "curl", "-s", &url]].concat()).await?, "hello");
    assert_eq!(t.internet().requests()[0].authorization.as_deref(), Some("Bearer one"));

    let guest = t.sandbox().await?;
    coppice(&["network", "set", &guest, "--allow", "*.example.test", "--deny", B]).await?;
    let shown: Network = serde_json::from_str(&coppice(&["network", "get", &guest]).await?)?;
    assert_eq!(shown, allowing(["*.example.test"]).deny(B));
    curl(&guest, &format!("http://{A} http://{B}")).await?;
    let log = coppice(&["logs", &guest, "--network"]).await?;
    let rows: Vec<Vec<_>> = log.lines().map(|row| row.split_whitespace().collect()).collect();
    for expected in [["allowed", "http", A, "80"], ["refused", "dns", B, "-"]] {
        assert!(rows.iter().any(|row| row[1..5] == expected), "{log}");
    }
    coppice(&["secret", "rm", "KEY"]).await?;
    assert_eq!(t.api().secrets().await?, []);
    Ok(())
}
