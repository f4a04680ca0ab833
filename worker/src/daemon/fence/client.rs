//! The fence, as a daemon that the worker keeps.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::state::{Request, State};
use crate::daemon::supervisor::Daemon;

/// A fence that is slower than this could be as late with a kill.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// Each request has a connection to itself, so one that is given up leaves no answer behind.
#[derive(Clone)]
pub struct Client(PathBuf);

impl Client {
    pub async fn ask(&self, request: &Request) -> Result<State> {
        let exchange = async {
            let (mut stream, mut reply) = (UnixStream::connect(&self.0).await?, Vec::new());
            stream.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
            stream.shutdown().await?;
            stream.read_to_end(&mut reply).await?;
            Ok(serde_json::from_slice(&reply)?)
        };
        timeout(ANSWER_LIMIT, exchange).await.context("the fence does not answer")?
    }
}

impl Daemon for Client {
    const NAME: &str = "fence";
    const ENVIRONMENT: Option<&[&str]> = Some(&["COPPICE_LOG"]);
    const REPLACEABLE: bool = true;

    async fn connect(socket: &Path) -> Result<Self> {
        let client = Self(socket.to_owned());
        client.ask(&Request::Show).await?;
        Ok(client)
    }

    async fn retire_if_unused(&self) -> Result<bool> {
        Ok(self.ask(&Request::Retire).await?.held.is_empty())
    }
}
