//! A `coppice dev` behind a real Squid that wants a login.

use std::{fs, net::Ipv4Addr, sync::Arc};

use anyhow::{Result, ensure};
use coppice_client::api::{Credential, SetSecret};
use coppice_tests::{
    Dev, Server,
    images::ImageBuilder,
    internet::{OPENED, PUBLIC},
    until,
};
use serde_json::json;
use tokio::net::TcpStream;

use crate::{
    building,
    egress::{A, B, allowing, curl},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_sandbox_goes_through_the_proxy_unless_its_host_is_bypassed.isolated().qemu_only(),
    an_image_is_pulled_from_a_mirror_through_the_proxy.isolated().qemu_only().full(),
}

const PROXY_PORT: u16 = 3129;
const MIRROR_PORT: u16 = 5000;
const PASSWORD: &str = "pa55word";
/// The password, hashed by `openssl passwd -apr1`.
const LOGINS: &str = "worker:$apr1$coppice$jJ6TyNJgszm8nCiJtbdC1/\n";
const BYPASSED: &str = "near.example.test";

/// The fields drop in this order.
struct Proxied {
    dev: Arc<Dev>,
    _squid: Server,
    files: ImageBuilder,
}

impl Proxied {
    async fn start(t: &TestEnv) -> Result<Self> {
        let files = ImageBuilder::new()?;
        let [log, access, logins] = ["cache.log", "access.log", "logins"].map(|it| files.arg(it));
        let config = format!(
            "http_port 127.0.0.1:{PROXY_PORT}\n\
             visible_hostname proxy.test\n\
             pid_filename none\n\
             cache_log {log}\n\
             access_log stdio:{access}\n\
             netdb_filename none\n\
             pinger_enable off\n\
             cache deny all\n\
             max_filedescriptors 1024\n\
             dns_nameservers 127.0.0.1\n\
             auth_param basic program /usr/lib/squid/basic_ncsa_auth {logins}\n\
             auth_param basic children 1\n\
             acl known proxy_auth REQUIRED\n\
             http_access allow known\n\
             http_access deny all\n"
        );
        files.write("squid.conf", config)?;
        files.write("logins", LOGINS)?;
        // Squid changes to a user of its own.
        files.sh("chmod 777 .; chmod 644 squid.conf logins").await?;
        // Every Squid gives its shared memory the same names, so each needs its own `/dev/shm`.
        let script = r#"mount -t tmpfs tmpfs /dev/shm && exec /usr/sbin/squid -N -f "$0""#;
        let command = ["unshare", "--mount", "sh", "-c", script, &files.arg("squid.conf")];
        let squid = serve(&files, "squid", &command, PROXY_PORT).await?;

        let proxy = format!("http://worker:{PASSWORD}@127.0.0.1:{PROXY_PORT}");
        let options = t.internet().dev_options().seeded().env("COPPICE_UPSTREAM_PROXY", proxy);
        let mirror = format!("http://{PUBLIC}:{MIRROR_PORT}");
        let options = options.flag("--no-proxy", BYPASSED).flag("--registry-mirror", mirror);
        Ok(Self { dev: Dev::start(options).await?, _squid: squid, files })
    }

    /// Waits for a tunnel to that port of [`PUBLIC`], which Squid logs when it ends, with the user
    /// who logged in. Returns the whole log.
    async fn tunnel_to(&self, port: u16) -> Result<String> {
        let line = format!("CONNECT {PUBLIC}:{port} worker HIER_DIRECT");
        let log = || fs::read_to_string(self.files.path("access.log"));
        until(&line, async || Ok(log()?.contains(&line))).await?;
        Ok(log()?)
    }

    async fn close(self) -> Result<()> {
        let gateway = self.dev.gateway()?;
        let logs = [self.dev.log(), self.dev.path("worker/egress.log")];
        for file in logs.into_iter().chain(["cmdline", "environ"].map(|it| gateway.path(it))) {
            let text = fs::read_to_string(&file)?;
            ensure!(!text.contains(PASSWORD), "the proxy's password is in {}", file.display());
        }
        self.dev.close().await
    }
}

async fn serve(files: &ImageBuilder, name: &str, command: &[&str], port: u16) -> Result<Server> {
    let server = Server::new(name, files.path(&format!("{name}.out")));
    server.start(std::process::Command::new(command[0]).args(&command[1..]))?;
    let listens = async || Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok());
    until(name, async || server.check().and(listens().await)).await?;
    Ok(server)
}

async fn a_sandbox_goes_through_the_proxy_unless_its_host_is_bypassed(t: &TestEnv) -> Result<()> {
    let proxied = Proxied::start(t).await?;
    t.internet().point(BYPASSED, OPENED);
    proxied.dev.api().set_secret("KEY", &SetSecret::new("one", [A])).await?;
    let credential = Credential::header(A, "Authorization", "Bearer ${secret.KEY}");
    let network = allowing(["public"]).credential(credential);
    let guest = proxied.dev.create(&t.small().network(network)).await?;

    // The first is bypassed, the second relayed, and the third inspected.
    let urls = [format!("http://{BYPASSED}/"), format!("http://{B}/"), format!("https://{A}/")];
    assert_eq!(curl(&guest, &urls.join(" ")).await?.0, "200");
    let requests = t.internet().requests();
    assert!(requests.iter().map(|it| &it.url).eq(&urls), "{requests:?}");
    let sent = Vec::from_iter(requests.iter().map(|it| it.authorization.as_deref()));
    assert_eq!(sent, [None, None, Some("Bearer one")]);

    proxied.tunnel_to(80).await?;
    let log = proxied.tunnel_to(443).await?;
    assert_eq!(log.matches(" CONNECT ").count(), 2, "{log}");
    proxied.close().await
}

async fn an_image_is_pulled_from_a_mirror_through_the_proxy(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let config = json!({
        "version": "0.1",
        "http": { "addr": format!(":{MIRROR_PORT}") },
        "storage": { "filesystem": { "rootdirectory": images.path("mirror") } },
    });
    images.write("mirror.yml", config.to_string())?;
    let command = ["docker-registry", "serve", &images.arg("mirror.yml")];
    let _mirror = serve(&images, "mirror", &command, MIRROR_PORT).await?;
    images.write("Dockerfile", "FROM scratch\nCOPY note /\n")?;
    images.write("note", "mirrored")?;
    images.sh("buildah bud -q --tag small .; push push small team/small:1").await?;

    let proxied = Proxied::start(t).await?;
    let memory = MEMORY_MIB.to_string();
    let mut cli = proxied.dev.cli(&["template", "build", "--memory", &memory, "small"]);
    cli.args(["--image", "team/small:1", "--no-docker-config"]);
    let (succeeded, built) = building::run(cli, "").await?;
    ensure!(succeeded, "{}", built.log);
    proxied.tunnel_to(MIRROR_PORT).await?;
    let guest = proxied.dev.create(&t.small().template("small")).await?;
    assert_eq!(guest.read("/note").await?, b"mirrored");
    proxied.close().await
}
