//! Real programs that work in Docker, in images that were not made for Coppice.

use anyhow::{Context, Result};
use coppice_client::api::{HostRule, RunCommand, TlsMode};
use coppice_tests::{Guest, Settings, images::ImageBuilder};

use crate::{
    egress::{A, B, allowing},
    fixtures::assert_mentions,
    test_env::TestEnv,
};

cases! {
    python_trusts_the_gateway_under_sudo.isolated(),
    every_runtime_trusts_the_gateway_under_sudo.isolated().full().qemu_only(),
    every_runtime_keeps_the_templates_own_ca_where_tls_is_passed_through.isolated().full().qemu_only(),
    chromium_trusts_the_gateway.isolated().full().qemu_only(),
    docker_compose_runs_containers_that_reach_what_the_policy_allows.isolated().full().qemu_only(),
}

/// Builds a template from a root filesystem that `xtask/src/test_images.rs` made.
async fn import(t: &TestEnv, name: &str) -> Result<()> {
    let dir = Settings::get().images.as_ref();
    let dir = dir.context("COPPICE_TEST_IMAGES is not set; `cargo xtask system --full` sets it")?;
    let images = ImageBuilder::new()?;
    images.sh(&format!("cp '{}/{name}.tar' layer; saved image layer", dir.display())).await?;
    build(t, &[name, "--archive", &images.arg("image")]).await
}

async fn build(t: &TestEnv, arguments: &[&str]) -> Result<()> {
    let mut build = t.cli(&[&["template", "build", "--memory", "1024"], arguments].concat());
    let built = build.output().await?;
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    Ok(())
}

/// A sandbox that may reach [`A`].
async fn sandbox_from(t: &TestEnv, name: &str) -> Result<Guest> {
    import(t, name).await?;
    t.create(&t.small().template(name).memory_mib(1024).network(allowing([A]))).await
}

/// Asserts that the server gets a request for `path`, which the client sends only after it has
/// accepted a certificate. The client need not like the answer.
async fn assert_requests(t: &TestEnv, guest: &Guest, script: &str, path: &str) -> Result<String> {
    t.internet().take_events();
    let result = t.api().run(guest, &RunCommand::shell(script).user("user")).await?;
    let requests = t.internet().requests();
    let arrived = requests.iter().any(|it| it.url.starts_with("https:") && it.url.ends_with(path));
    assert!(arrived, "`{script}` sent {requests:?}: {result:#?}");
    Ok(result.stdout)
}

async fn python_trusts_the_gateway_under_sudo(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    // As requests and httpx do, it takes its CAs from the variable alone.
    let program = format!(
        "import os, socket, ssl
context = ssl.create_default_context(cafile=os.environ['REQUESTS_CA_BUNDLE'])
tls = context.wrap_socket(socket.create_connection(('{A}', 443)), server_hostname='{A}')
tls.sendall(b'GET /python HTTP/1.1\\r\\nHost: {A}\\r\\n\\r\\n')
print(tls.recv(12).decode())"
    );
    guest.write("/tmp/get.py", program.as_bytes()).await?;
    let answer = assert_requests(t, &guest, "sudo python3 -S /tmp/get.py", "/python").await?;
    assert_eq!(answer, "HTTP/1.1 200\n");
    Ok(())
}

async fn assert_every_runtime_reaches(t: &TestEnv, guest: &Guest, host: &str) -> Result<()> {
    let grpc = format!(
        "import sys; sys.path.append('/opt/wheels'); import grpc; \
         grpc.secure_channel('{host}', grpc.ssl_channel_credentials()).unary_unary('/grpc/Call')(b'')"
    );
    let java = "keytool -J-Xint -printcrl -file";
    let pkcs12 = "-J-Djavax.net.ssl.trustStore=/opt/jdk/lib/security/cacerts";
    let deno = "DENO_NO_UPDATE_CHECK=1 /opt/wheels/bin/deno";
    let uv = "/opt/wheels/bin/uv pip install --no-index --target /tmp/uv";
    let clients = [
        ("/node", format!("node -e \"https.get('https://{host}/node', it => it.resume())\"")),
        ("/deno", format!("env {deno} eval \"await fetch('https://{host}/deno')\"")),
        // skopeo is written in Go.
        ("/tags/list", format!("skopeo list-tags docker://{host}/go")),
        ("/uv", format!("{uv} -r https://{host}/uv")),
        ("/grpc/Call", format!("python3 -c \"{grpc}\"")),
        ("/jks", format!("{java} https://{host}/jks")),
        ("/pkcs12", format!("{java} https://{host}/pkcs12 {pkcs12}")),
    ];
    for (path, client) in clients {
        assert_requests(t, guest, &format!("sudo {client}"), path).await?;
    }
    Ok(())
}

async fn every_runtime_trusts_the_gateway_under_sudo(t: &TestEnv) -> Result<()> {
    let guest = sandbox_from(t, "tls-clients").await?;
    assert_every_runtime_reaches(t, &guest, A).await?;
    // With the password, keytool checks the store's digest. The JDK's own CAs are still there.
    let list = "keytool -J-Xint -list -cacerts -storepass changeit -alias debian:isrg_root_x1.pem";
    assert_mentions(&guest.sh(list).await?, "trustedCertEntry");
    Ok(())
}

/// It trusts the test servers' CA in the ways that a company's Dockerfile would.
const WITH_OWN_CA: &str = r#"FROM template://tls-clients
COPY own.crt /usr/local/share/ca-certificates/own.crt
COPY own.crt /extra.pem
ENV NODE_EXTRA_CA_CERTS=/extra.pem DENO_CERT=/extra.pem
# A step's own bundle has the egress root too.
RUN test $(grep -c BEGIN /extra.pem) = 2
# Linking every public CA again would take minutes under emulation.
RUN : >/etc/ca-certificates.conf && rm -f /etc/ca-certificates/update.d/* && \
    find /etc/ssl/certs -maxdepth 1 -type l -delete && update-ca-certificates
RUN for store in /etc/ssl/certs/java/cacerts /opt/jdk/lib/security/cacerts; do \
      keytool -J-Xint -importcert -noprompt -alias own -keystore $store -storepass changeit \
        -file /usr/local/share/ca-certificates/own.crt || exit; \
    done
"#;

async fn every_runtime_keeps_the_templates_own_ca_where_tls_is_passed_through(
    t: &TestEnv,
) -> Result<()> {
    import(t, "tls-clients").await?;
    let context = ImageBuilder::new()?;
    context.write("Dockerfile", WITH_OWN_CA)?;
    context.write("own.crt", std::fs::read(t.internet().authority())?)?;
    build(t, &["own-ca", &context.arg("")]).await?;

    let network = allowing([A]).allow(HostRule::new(B).tls(TlsMode::Passthrough));
    let guest = t.create(&t.small().template("own-ca").memory_mib(1024).network(network)).await?;
    assert_every_runtime_reaches(t, &guest, B).await?;
    // The template's variable names another file, and inspection works all the same.
    let node = format!("node -e \"https.get('https://{A}/inspected', it => it.resume())\"");
    assert_requests(t, &guest, &node, "/inspected").await.map(drop)
}

/// This build is the one that Playwright runs, and it reads no enterprise policy.
async fn chromium_trusts_the_gateway(t: &TestEnv) -> Result<()> {
    let guest = sandbox_from(t, "tls-clients").await?;
    let chromium = format!(
        "/usr/lib/chromium/chromium-headless-shell --no-sandbox --no-zygote --single-process \
         --disable-gpu --dump-dom https://{A}/chromium"
    );
    assert_mentions(&assert_requests(t, &guest, &chromium, "/chromium").await?, "hello");
    Ok(())
}

const COMPOSE: &str = r#"version: "3"
services:
  web:
    image: inner
    command: [sh, -c, "echo from web > index.html; exec httpd -f -p 80"]
    ports: ["8080:80"]
  client:
    image: inner
    command: [sleep, "3000"]
"#;

async fn docker_compose_runs_containers_that_reach_what_the_policy_allows(
    t: &TestEnv,
) -> Result<()> {
    let (guest, images) = (sandbox_from(t, "docker").await?, ImageBuilder::new()?);
    images.sh("busybox_root root; tar -C root -cf inner.tar .").await?;
    guest.write("/app/inner.tar", &std::fs::read(images.path("inner.tar"))?).await?;
    guest.write("/app/docker-compose.yml", COMPOSE.as_bytes()).await?;
    let start = "dockerd >/var/log/dockerd.log 2>&1 &
        until docker version >/dev/null 2>&1; do
            kill -0 $! || { tail -20 /var/log/dockerd.log; exit 1; }
            sleep 1
        done
        cd /app && docker import inner.tar inner && COMPOSE_HTTP_TIMEOUT=600 docker-compose up -d";
    guest.sh(start).await?;

    let get = |url: &str| format!("docker exec app_client_1 wget -qO- {url}");
    guest.until(&get("http://web")).await?;
    let published =
        r"exec 3<>/dev/tcp/$HOSTNAME/8080; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3";
    assert_mentions(&guest.sh(published).await?, "from web");

    // The containers carry on after a restore.
    guest.suspend().await?;
    guest.resume().await?;
    t.internet().take_events();
    assert_eq!(guest.sh(&get(&format!("http://{A}/inside"))).await?, "hello");
    let refused = guest.run(&get(&format!("http://{B}/inside"))).await?;
    assert_eq!(refused.exit_code, Some(1), "{refused:?}");
    let urls: Vec<_> = t.internet().requests().into_iter().map(|request| request.url).collect();
    assert_eq!(urls, [format!("http://{A}/inside")]);
    Ok(())
}
