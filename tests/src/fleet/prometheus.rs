//! A Prometheus that scrapes a fleet, with the rules that Coppice ships.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use coppice_mesh::Role;
use serde_json::{Value, json};

use super::{Fleet, Node, on};
use crate::{Server, until};

const RULES: &str = include_str!("../../../monitoring/alerts.yml");
const PORT: u16 = 9090;

/// It runs on the first node's machine, until it is dropped.
pub struct Prometheus<'a> {
    host: &'a Node,
    server: Server,
    _dir: tempfile::TempDir,
}

impl<'a> Prometheus<'a> {
    pub async fn start(fleet: &'a Fleet) -> Result<Self> {
        let (host, dir) = (&fleet.nodes()[0], tempfile::tempdir_in(fleet.dir())?);
        let jobs = [Role::Scheduler, Role::Worker, Role::Gateway].map(|role| {
            let running = fleet.all(role).filter(|node| node.process().is_ok());
            let targets = Vec::from_iter(running.map(|node| node.metrics_address().to_string()));
            json!({"job_name": format!("coppice-{role}"), "static_configs": [{"targets": targets}]})
        });
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": jobs,
        });
        fs::write(dir.path().join("prometheus.yml"), config.to_string())?;
        fs::write(dir.path().join("alerts.yml"), RULES)?;
        let mut command = Command::new("prometheus");
        command
            .current_dir(&dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={}:{PORT}", host.address.ip()));
        let server = Server::new("prometheus", dir.path().join("log"));
        host.enter(|| server.start(&mut command))?;
        let this = Self { host, server, _dir: dir };
        let serves = async || this.server.check().map(|()| this.query("up").is_ok());
        until("Prometheus to serve", serves).await.with_context(|| this.server.log_tail())?;
        Ok(this)
    }

    /// The series that an expression gives now.
    pub fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let mut data = self.api("query", &[("query", expression)])?;
        Ok(serde_json::from_value(data["result"].take())?)
    }

    /// The `data` of an answer from `/api/v1/PATH`.
    pub fn api(&self, path: &str, query: &[(&str, &str)]) -> Result<Value> {
        let url = format!("http://{}:{PORT}/api/v1/{path}", self.host.address.ip());
        let mut answer: Value = on(self.host, async || {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
            Ok(client.get(url).query(query).send().await?.json().await?)
        })?;
        ensure!(answer["status"] == "success", "{path} {query:?}: {answer}");
        Ok(answer["data"].take())
    }
}
