//! A gateway behind a real Squid, and behind a real SOCKS5 server.

use std::{
    fs::{self, Permissions},
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use coppice_proto::network::{Credential, ProxyLogin};
use hickory_proto::op::ResponseCode;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
};

use crate::{
    client::get,
    guest::echoes,
    harness::{Harness, SHARED, allow, allow_but, until},
    resolver::{LOSSY, SILENT},
    servers::{BANNER, ECHO, SPEAKS_FIRST},
};

const PORT: u16 = 3129;
const HTTP: &str = "proxy=http://127.0.0.1:3129";
const SOCKS: &str = "proxy=socks5://localhost:3129";
const PASSWORD: &str = "pa55word";
/// Only Squid's hosts file has this name.
const FAR: &str = "far.test";
const FAR_ADDRESS: &str = "203.0.113.77";

/// Start it after the harness, so that it is in the harness's namespace.
struct Proxy {
    process: Child,
    dir: TempDir,
}

impl Proxy {
    /// It wants a login, and refuses port 8080.
    async fn squid() -> Self {
        let dir = TempDir::new().unwrap();
        // Squid changes to a user of its own.
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        let path = dir.path().display();
        let config = format!(
            "http_port 127.0.0.1:{PORT}\n\
             visible_hostname proxy.test\n\
             pid_filename none\n\
             cache_log {path}/cache.log\n\
             access_log stdio:{path}/access.log\n\
             netdb_filename none\n\
             pinger_enable off\n\
             cache deny all\n\
             max_filedescriptors 1024\n\
             dns_nameservers 127.0.0.53\n\
             hosts_file {path}/hosts\n\
             auth_param basic program /usr/lib/squid/basic_ncsa_auth {path}/logins\n\
             auth_param basic children 1\n\
             acl known proxy_auth REQUIRED\n\
             acl closed port 8080\n\
             http_access deny closed\n\
             http_access allow known\n\
             http_access deny all\n"
        );
        for (name, text) in [
            ("squid.conf", config),
            ("hosts", format!("{FAR_ADDRESS} {FAR}\n")),
            // This is the password, hashed by `openssl passwd -apr1`.
            ("logins", "worker:$apr1$coppice$jJ6TyNJgszm8nCiJtbdC1/\n".into()),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
            fs::set_permissions(dir.path().join(name), Permissions::from_mode(0o644)).unwrap();
        }
        // Every Squid gives its shared memory the same names, so each needs its own `/dev/shm`.
        let script = r#"mount -t tmpfs tmpfs /dev/shm && exec /usr/sbin/squid -N -f "$0""#;
        let mut squid = Command::new("unshare");
        squid.args(["--mount", "sh", "-c", script]).arg(dir.path().join("squid.conf"));
        Self::start(squid, dir).await
    }

    async fn socks() -> Self {
        let mut socks = Command::new("microsocks");
        socks.args(["-i", "127.0.0.1", "-p", &PORT.to_string(), "-u", "worker", "-P", PASSWORD]);
        socks.stderr(Stdio::null());
        Self::start(socks, TempDir::new().unwrap()).await
    }

    async fn start(mut command: Command, dir: TempDir) -> Self {
        let process = command.kill_on_drop(true).spawn();
        let mut process = process.expect("these tests need squid and microsocks");
        until(async || {
            assert_eq!(process.try_wait().unwrap(), None, "the proxy has exited");
            TcpStream::connect(("127.0.0.1", PORT)).await.is_ok()
        })
        .await;
        Self { process, dir }
    }

    /// What Squid was asked for. It writes a line when a tunnel ends.
    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("access.log")).unwrap_or_default()
    }
}

async fn log_in(harness: &Harness, password: &str) {
    let login = ProxyLogin { username: "worker".into(), password: password.into() };
    harness.egress.set_proxy_login(Some(login)).await.unwrap();
}

async fn behind(settings: &[&str]) -> (Harness, Proxy) {
    let harness = Harness::with(settings).await;
    let proxy = if settings[0] == HTTP { Proxy::squid().await } else { Proxy::socks().await };
    log_in(&harness, PASSWORD).await;
    (harness, proxy)
}

pub async fn every_kind_of_connection_goes_through_the_proxy() {
    for setting in [HTTP, SOCKS] {
        let (harness, mut proxy) = behind(&[setting]).await;
        let mut access = allow(&["a.test", "a.test:22", "public"]);
        let [host, header, value] = ["a.test", "x-key", "secret"].map(String::from);
        let credential = Credential { host, header, value, ..Credential::default() };
        access.network.credentials.push(credential);
        let guest = harness.guest(access).await;

        guest.get("https://a.test/").await.is_served();
        let seen = harness.servers.only_request().headers;
        assert!(seen["x-key"] == "secret" && !seen.contains_key("proxy-authorization"));
        guest.get("http://a.test/").await.is_served();
        assert!(guest.reaches("b.test", ECHO).await);
        let (mut ssh, mut banner) =
            (guest.connect("a.test", SPEAKS_FIRST).await, [0; BANNER.len()]);
        ssh.read_exact(&mut banner).await.unwrap();
        assert!(banner == BANNER && echoes(&mut ssh).await);
        if setting == HTTP {
            until(async || proxy.log().contains(&format!("CONNECT {SHARED}:443 worker"))).await;
            assert!(!proxy.log().contains(".test"));
        }

        // With the proxy gone, nothing falls back to a direct connection.
        proxy.process.kill().await.unwrap();
        harness.servers.connections();
        for url in ["https://a.test/", "https://b.test/", "http://b.test/"] {
            guest.get(url).await.is(502, "the upstream proxy cannot be reached");
        }
        harness.servers.assert_untouched();
    }
}

pub async fn a_proxy_that_refuses_is_named_with_its_reason() {
    for (setting, port, why) in [
        (HTTP, 8080, "the upstream proxy answered 403 Forbidden"),
        (HTTP, 81, "the upstream proxy could not connect, and answered 503"),
        (SOCKS, 81, "the upstream proxy answered: the host refused"),
    ] {
        let (harness, _proxy) = behind(&[setting]).await;
        let guest = harness.guest(allow(&["public"])).await;
        guest.get(&format!("http://a.test:{port}/")).await.is(502, why);
        log_in(&harness, "mistaken").await;
        guest.get("http://a.test/").await.is(502, "the upstream proxy wants a login");
        harness.egress.set_proxy_login(None).await.unwrap();
        guest.get("http://a.test/").await.is(502, "the upstream proxy wants a login");
        harness.servers.assert_untouched();
        let log = harness.log(&guest).await.concat();
        assert!(log.contains(&format!("failed tcp a.test:{port} {why}")), "{log}");
        assert!(!log.contains(PASSWORD) && !log.contains("mistaken"));
    }
}

/// The listener answers once. A second attempt would find no proxy, and fail for that reason.
pub async fn a_refused_login_is_not_tried_for_the_next_address() {
    let harness = Harness::with(&[HTTP]).await;
    harness.resolver.set("a.test", &[SHARED, "203.0.113.11"]);
    let listener = TcpListener::bind(("127.0.0.1", PORT)).await.unwrap();
    tokio::spawn(async move {
        let (mut tcp, _) = listener.accept().await.unwrap();
        drop(listener);
        tcp.write_all(b"HTTP/1.1 407 Login\r\n\r\n").await.unwrap();
        tcp.read_to_end(&mut Vec::new()).await
    });
    let guest = harness.guest(allow(&["a.test"])).await;
    guest.get("http://a.test/").await.is(502, "wants a login");
}

/// No proxy runs here, so a connection that is sent to it fails with a 502.
pub async fn the_policy_and_the_bypass_list_apply_before_the_proxy() {
    let settings = [HTTP, "bypass=corp.test", "bypass=203.0.113.32/28", "open=127.0.0.1/32"];
    let harness = Harness::with(&settings).await;
    harness.resolver.set("inner.test", &["10.9.0.5"]);
    harness.resolver.set("near.test", &["203.0.113.33"]);
    let guest = harness.guest(allow_but(&["*.test", "127.0.0.1"], &["b.test"])).await;
    guest.get("https://a.test/").await.is(502, "upstream proxy");
    guest.get_at(SHARED, "https://b.test/").await.is(403, "in `deny`");
    guest.get("https://inner.test/").await.is(403, "private");
    guest.get(&format!("http://127.0.0.1:{PORT}/")).await.is(403, "platform's own");
    harness.servers.assert_untouched();
    for access in [allow(&["*.test"]), allow(&["public"])] {
        harness.update(&guest, access).await;
        guest.get("http://git.corp.test/").await.is_served();
        guest.get("http://near.test/").await.is_served();
        guest.get("http://a.test/").await.is(502, "upstream proxy");
    }
}

pub async fn an_unresolved_name_needs_the_operators_declaration() {
    let (harness, _proxy) = behind(&[HTTP]).await;
    harness.resolver.fail(FAR, ResponseCode::NXDomain);
    let guest = harness.guest(allow(&[FAR])).await;
    guest.get("https://far.test/").await.is(403, "--proxy-blocks-private");
    harness.update(&guest, allow(&["public"])).await;
    harness.resolver.fail("broken.test", ResponseCode::ServFail);
    for name in [FAR, "broken.test"] {
        assert_eq!(guest.look_up(name).await, None);
        let line = harness.log(&guest).await.pop().unwrap();
        let is_refusal = line.starts_with(&format!("refused dns {name}:0"));
        assert!(is_refusal && line.contains("--proxy-blocks-private"), "{line}");
    }
    harness.servers.assert_untouched();

    let (harness, _proxy) = behind(&[HTTP, "blocks_private=true", "internal=corp.test"]).await;
    let guest = harness.guest(allow(&[FAR])).await;
    for code in [ResponseCode::NXDomain, ResponseCode::ServFail] {
        harness.resolver.fail(FAR, code);
        guest.get("https://far.test/").await.is_served();
        assert_eq!(harness.servers.connections(), [FAR_ADDRESS]);
        assert!(harness.egress.addresses(FAR).await.unwrap().is_empty());
    }
    harness.update(&guest, allow(&["public"])).await;
    assert_eq!(guest.look_up("db.corp.test").await, None);
    let mut held = guest.connect(FAR, ECHO).await;
    assert!(echoes(&mut held).await);

    // Nobody would check a rule about addresses, so the name is refused.
    harness.update(&guest, allow_but(&["public"], &["203.0.113.64/26"])).await;
    assert!(!echoes(&mut held).await);
    harness.servers.connections();
    guest.get("http://far.test/").await.is(403, "`203.0.113.64/26` in `deny`");
    harness.servers.assert_untouched();
}

pub async fn a_lost_query_is_repeated_before_its_name_is_left_to_the_proxy() {
    let harness = Harness::with(&[HTTP, "blocks_private=true"]).await;
    let guest = harness.guest(allow(&["public"])).await;
    let (lossy, silent) = tokio::join!(guest.look_up(LOSSY), guest.look_up(SILENT));
    assert_eq!(lossy.unwrap().to_string(), SHARED);
    assert!(matches!(silent, Some(IpAddr::V4(address)) if address.octets()[0] >= 240));

    // The silence is remembered, so the next lookup does not wait for it again.
    let asked = harness.resolver.asked().len();
    assert_eq!(guest.look_up(SILENT).await, silent);
    assert_eq!(harness.resolver.asked().len(), asked);
}

pub async fn the_client_goes_through_the_proxy_and_checks_addresses_first() {
    for setting in [HTTP, SOCKS] {
        let (harness, _proxy) = behind(&[setting]).await;
        let error = get(&harness.client(&[setting]), "https://a.test/").await.unwrap_err();
        assert!(error.to_string().contains("wants a login"), "{error}");

        let client = harness.client(&[&setting.replace("//", &format!("//worker:{PASSWORD}@"))]);
        harness.resolver.set("inside.test", &["10.9.0.5"]);
        assert!(get(&client, "http://inside.test/").await.unwrap_err().is_refusal());
        harness.servers.assert_untouched();
        assert_eq!(get(&client, "https://a.test/").await.unwrap(), 200);
        assert!(!harness.servers.only_request().headers.contains_key("proxy-authorization"));
        assert_eq!(harness.servers.connections(), [SHARED]);
    }
}
