//! Pulls through a real Squid and a real SOCKS5 server, on loopback.

use std::{
    fs::Permissions,
    net::{IpAddr, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    process::{Child, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use coppice_image::{AddressPolicy, RegistryAccess};
use coppice_proto::network::UpstreamProxy;

use super::{
    registry::NoAddresses,
    servers::{Registry, access, log_in, serve},
    *,
};
use crate::assert_fails;

const CHECK_LOGIN: &str =
    r#"while read -r _ password; do [ "$password" = friend ] && echo OK || echo ERR; done"#;

/// It takes the user `worker`, with the password `friend`.
struct Proxy {
    process: Child,
    scheme: &'static str,
    port: u16,
    _dir: TempDir,
}

impl Proxy {
    /// A Squid that allows only a `CONNECT` that names `target` in just this way.
    fn squid(target: &str) -> Self {
        let (dir, port) = (TempDir::new().unwrap(), free_port());
        let path = dir.path().display();
        let config = format!(
            "http_port 127.0.0.1:{port}
             auth_param basic program /bin/sh {path}/login
             acl known proxy_auth REQUIRED
             acl target url_regex ^{target}$
             http_access deny !known
             http_access allow target
             http_access deny all
             hosts_file {path}/hosts
             dns_nameservers 127.0.0.1
             visible_hostname squid.test
             pid_filename none
             access_log none
             cache_log /dev/null
             netdb_filename none
             pinger_enable off
             max_filedescriptors 1024
             shutdown_lifetime 0 seconds\n"
        );
        let hosts = "127.0.0.1 registry.test squid.test\n";
        // Squid gives up root before it reads these.
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        for (name, text) in [("config", &*config), ("login", CHECK_LOGIN), ("hosts", hosts)] {
            fs::write(dir.path().join(name), text).unwrap();
            fs::set_permissions(dir.path().join(name), Permissions::from_mode(0o644)).unwrap();
        }
        let mut squid = Command::new("/usr/sbin/squid");
        squid.args(["-N", "-n", &format!("pulls{port}"), "-f"]).arg(dir.path().join("config"));
        Self::start(&mut squid, "http", port, dir)
    }

    fn socks() -> Self {
        let (mut socks, port) = (Command::new("microsocks"), free_port());
        socks.args(["-i", "127.0.0.1", "-p", &port.to_string(), "-u", "worker", "-P", "friend"]);
        Self::start(socks.stderr(Stdio::null()), "socks5", port, TempDir::new().unwrap())
    }

    fn start(command: &mut Command, scheme: &'static str, port: u16, dir: TempDir) -> Self {
        let process = command.spawn().expect("these tests need squid and microsocks");
        let (mut proxy, started) = (Self { process, scheme, port, _dir: dir }, Instant::now());
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert_eq!(proxy.process.try_wait().unwrap(), None, "the proxy has exited");
            assert!(started.elapsed().as_secs() < 60, "the proxy does not listen");
            std::thread::sleep(Duration::from_millis(10));
        }
        proxy
    }

    fn settings(&self, password: &str) -> UpstreamProxy {
        let url = format!("{}://worker:{password}@127.0.0.1:{}", self.scheme, self.port);
        UpstreamProxy { url: url.parse().unwrap(), bypass: Vec::new(), blocks_private: false }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // After a SIGKILL, Squid would leave its files in /dev/shm.
        if let Ok(None) = self.process.try_wait() {
            _ = Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]).status();
        }
        _ = self.process.wait();
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A registry with TLS and a password, its image's name, and what is needed to pull that directly.
fn private_registry(buildah: &Buildah) -> (Registry, String, RegistryAccess) {
    let (registry, certificate) = Registry::with_tls_and_password(buildah);
    registry.push(buildah, "push --creds ada:sesame sample", "app:v1");
    let (mut access, _) = access(&["registry.test"], registry.port);
    access.plain_http.clear();
    access.extra_roots = certificate;
    log_in(&mut access, registry.port, "sesame");
    let name = format!("registry.test:{}/app:v1", registry.port);
    (registry, name, access)
}

#[tokio::test]
async fn a_proxy_is_asked_for_the_checked_address_unless_it_is_bypassed() {
    let buildah = Buildah::new();
    let (registry, name, mut access) = private_registry(&buildah);
    for proxy in [Proxy::squid(&format!("127.0.0.1:{}", registry.port)), Proxy::socks()] {
        access.proxy = Some(proxy.settings("friend"));
        assert_is_sample(Image::pull(&name, &access).await).await;
        let itself = format!("registry.test:{}/app", proxy.port);
        assert_fails(Image::pull(&itself, &access).await, "it is the upstream proxy");
        let denied = format!("127.0.0.1:{}/app:v1", registry.port);
        assert_fails(Image::pull(&denied, &access).await, "no rule allows it");

        access.proxy = Some(proxy.settings("stranger"));
        assert_fails(Image::pull(&name, &access).await, "the upstream proxy wants a login");
        for entry in ["registry.test", "127.0.0.0/8"] {
            let bypass = vec![entry.parse().unwrap()];
            access.proxy = Some(UpstreamProxy { bypass, ..proxy.settings("stranger") });
            assert_is_sample(Image::pull(&name, &access).await).await;
        }
    }
}

#[tokio::test]
async fn a_name_is_left_to_the_proxy_only_if_it_blocks_private_addresses() {
    let buildah = Buildah::new();
    let (registry, name, mut access) = private_registry(&buildah);
    let squid = Proxy::squid(&format!("registry.test:{}", registry.port));
    let trusted = UpstreamProxy { blocks_private: true, ..squid.settings("friend") };
    access.proxy = Some(trusted.clone());
    assert_fails(Image::pull(&name, &access).await, "the upstream proxy answered 403");

    access.address_policy = Arc::new(NoAddresses);
    assert_is_sample(Image::pull(&name, &access).await).await;
    access.proxy = Some(UpstreamProxy { blocks_private: false, ..trusted });
    assert_fails(Image::pull(&name, &access).await, "only --proxy-blocks-private");
}

struct ThreeAddresses;

#[async_trait::async_trait]
impl AddressPolicy for ThreeAddresses {
    async fn admit(&self, _: &str, _: u16) -> Result<Vec<IpAddr>, String> {
        Ok(Vec::from([1, 2, 3].map(|last| IpAddr::from([127, 0, 0, last]))))
    }
}

#[tokio::test]
async fn a_refused_login_is_not_repeated_for_the_names_other_addresses() {
    let logins = Arc::new(AtomicUsize::new(0));
    let counted = logins.clone();
    let refuse = move || async move {
        counted.fetch_add(1, Relaxed);
        http::StatusCode::PROXY_AUTHENTICATION_REQUIRED
    };
    let port = serve(|_| axum::Router::new().fallback(refuse)).await;
    let url = format!("http://worker:stranger@127.0.0.1:{port}").parse().unwrap();
    let mut access = RegistryAccess::new(Arc::new(ThreeAddresses));
    access.proxy = Some(UpstreamProxy { url, bypass: Vec::new(), blocks_private: false });
    assert_fails(Image::pull("registry.test/app", &access).await, "wants a login");
    assert_eq!(logins.load(Relaxed), 1);
}
