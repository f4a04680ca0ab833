//! A real registry, and stand-ins for the services around one. All are on loopback.

use std::{
    io::{BufRead, BufReader},
    net::{IpAddr, Ipv4Addr},
    process::{Child, Stdio},
    sync::Arc,
};

use coppice_image::{AddressPolicy, Credentials, RegistryAccess};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;

/// `ada`, with the password `sesame`.
const USERS: &str = "ada:$2b$04$reCCpC8LHqt4b4SCYZvLA.XT6oabGilLC6RjNxi46U338RPoe4FGq\n";

pub struct Registry {
    process: Child,
    pub port: u16,
}

impl Registry {
    pub fn open(buildah: &Buildah) -> Self {
        Self::start(buildah, json!({ "http": {} }))
    }

    /// With TLS as `registry.test`, and a password. Also returns its certificate.
    pub fn with_tls_and_password(buildah: &Buildah) -> (Self, String) {
        let made = rcgen::generate_simple_self_signed(["registry.test".into()]).unwrap();
        fs::write(buildah.path("certificate"), made.cert.pem()).unwrap();
        fs::write(buildah.path("key"), made.signing_key.serialize_pem()).unwrap();
        fs::write(buildah.path("users"), USERS).unwrap();
        let config = json!({
            "http": { "tls": { "certificate": "certificate", "key": "key" } },
            "auth": { "htpasswd": { "realm": "test", "path": "users" } },
        });
        (Self::start(buildah, config), made.cert.pem())
    }

    fn start(buildah: &Buildah, mut config: Value) -> Self {
        config["version"] = "0.1".into();
        config["http"]["addr"] = "127.0.0.1:0".into();
        config["storage"] = json!({ "filesystem": { "rootdirectory": buildah.path("registry") } });
        fs::write(buildah.path("registry.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "registry.yml"]).current_dir(&buildah.0);
        let started = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut registry =
            Self { process: started.expect("these tests need docker-registry"), port: 0 };
        let mut log = BufReader::new(registry.process.stderr.take().unwrap()).lines();
        let port = log.find_map(|line| {
            let line = line.unwrap();
            eprintln!("{line}");
            line.split_once("listening on 127.0.0.1:")?.1.split([',', '"']).next()?.parse().ok()
        });
        registry.port = port.expect("the registry did not start");
        std::thread::spawn(move || log.for_each(drop));
        registry
    }

    /// `command` is buildah's, up to the destination.
    pub fn push(&self, buildah: &Buildah, command: &str, name: &str) {
        let (options, image) = command.rsplit_once(' ').unwrap();
        let destination = format!("docker://127.0.0.1:{}/{name}", self.port);
        buildah.run(&format!("{options} --tls-verify=false {image} {destination}"));
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// Allows the names that it is given, which only it can resolve, and records each question.
pub struct Rules {
    allowed: Vec<&'static str>,
    pub asked: Mutex<Vec<String>>,
}

#[async_trait::async_trait]
impl AddressPolicy for Rules {
    async fn admit(&self, host: &str, _: u16) -> Result<Vec<IpAddr>, String> {
        self.asked.lock().push(host.into());
        let is_allowed = self.allowed.contains(&host);
        is_allowed.then(|| vec![Ipv4Addr::LOCALHOST.into()]).ok_or("no rule allows it".into())
    }
}

/// Every name that the tests use is spoken to on `port` without TLS.
pub fn access(allowed: &[&'static str], port: u16) -> (RegistryAccess, Arc<Rules>) {
    let rules = Arc::new(Rules { allowed: allowed.into(), asked: Mutex::default() });
    let mut access = RegistryAccess::new(rules.clone());
    let hosts = ["registry.test", "tokens.test", "store.test", "127.0.0.1"];
    access.plain_http.extend(hosts.map(|host| format!("{host}:{port}")));
    (access, rules)
}

pub fn log_in(access: &mut RegistryAccess, port: u16, password: &str) {
    let credentials = Credentials { username: "ada".into(), password: password.into() };
    access.credentials.insert(format!("registry.test:{port}"), credentials);
}

/// Collects what a pull would write to a build's log.
pub fn notes(access: &mut RegistryAccess) -> Arc<Mutex<Vec<String>>> {
    let notes = Arc::new(Mutex::new(Vec::new()));
    let written = notes.clone();
    access.on_note = Arc::new(move |note: String| written.lock().push(note));
    notes
}

pub fn http_client() -> reqwest::Client {
    #[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

pub async fn serve(router: impl FnOnce(u16) -> axum::Router) -> u16 {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, router(port)).into_future());
    port
}
