//! Container images, made by buildah from this host's programs, and a real registry for them.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use tempfile::TempDir;
use tokio::{net::TcpStream, process::Command};

use crate::{
    Server,
    internet::{Internet, PUBLIC},
    until,
};

/// `ada`, with the password `sesame`.
const USERS: &str = "ada:$2b$04$reCCpC8LHqt4b4SCYZvLA.XT6oabGilLC6RjNxi46U338RPoe4FGq\n";
const PORT: u16 = 5000;

/// A directory to make images and build contexts in.
pub struct ImageBuilder(TempDir);

impl ImageBuilder {
    pub fn new() -> Result<Self> {
        Ok(Self(TempDir::with_prefix("coppice-images-")?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Like [`Self::path`], as a command-line argument.
    pub fn arg(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(fs::write(path, content)?)
    }

    /// Runs a script there, with the functions of `images.sh`.
    pub async fn sh(&self, script: &str) -> Result<String> {
        let all = format!("{}\n{script}", include_str!("images.sh"));
        let mut bash = Command::new("bash");
        let output =
            bash.args(["-c", &all]).current_dir(&self.0).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Starts [`REGISTRY`], with TLS and a password. Call it on the isolated network.
    pub async fn registry(&self, internet: &Internet) -> Result<Server> {
        let (certificate, key) = internet.site_identity();
        let config = json!({
            "version": "0.1",
            "http": { "addr": format!(":{PORT}"), "tls": { "certificate": certificate, "key": key } },
            "auth": { "htpasswd": { "realm": "test", "path": self.path("users") } },
            "storage": { "filesystem": { "rootdirectory": self.path("registry") } },
        });
        self.write("users", USERS)?;
        self.write("registry.yml", config.to_string())?;
        let server = Server::new("the registry", self.path("registry.log"));
        let mut serve = std::process::Command::new("docker-registry");
        server.start(serve.arg("serve").arg(self.path("registry.yml")))?;
        let listens = async || Ok(TcpStream::connect((PUBLIC, PORT)).await.is_ok());
        until("the registry", async || server.check().and(listens().await)).await?;
        Ok(server)
    }
}

/// The registry's host and port, as they appear in an image's name.
pub const REGISTRY: &str = "registry.example.test:5000";
