//! A headless Chromium that shows one page.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use coppice_tests::{Server, until};
use tempfile::TempDir;

/// Dropping it ends the browser.
pub struct Browser {
    // These two drop in this order.
    process: Server,
    _profile: TempDir,
}

impl Browser {
    /// It reaches only the hosts that `resolver_rule` names, as in `MAP a.test 127.0.0.1:80`.
    pub fn open(url: &str, resolver_rule: &str) -> Result<Self> {
        let profile = TempDir::new()?;
        let process = Server::new("chromium", profile.path().join("log"));
        let mut command = Command::new("chromium");
        command
            .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"])
            .args(["--disable-background-networking", "--disable-component-update"])
            .args(["--disable-sync", "--no-proxy-server", "--enable-logging=stderr"])
            .arg(format!("--host-resolver-rules={resolver_rule}, MAP * ~NOTFOUND"))
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .arg(url);
        process.start(&mut command)?;
        Ok(Self { process, _profile: profile })
    }

    /// Waits until the page has written this to its console.
    pub async fn logs(&self, text: &str) -> Result<()> {
        let is_logged = async || -> Result<bool> {
            self.process.check()?;
            Ok(String::from_utf8_lossy(&fs::read(self.process.log())?).contains(text))
        };
        let what = format!("the page to log {text:?}");
        until(&what, is_logged).await.with_context(|| self.process.log_tail())
    }
}
