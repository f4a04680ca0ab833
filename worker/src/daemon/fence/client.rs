//! The client of the fence's socket.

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

/// A fence that is slower than this to answer could be just as late with a kill.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Each request uses its own connection, so a cancelled one leaves no stale reply for the next.
#[derive(Clone)]
pub struct Client(PathBuf);

impl Client {
    pub async fn call(&self, request: &Request) -> Result<State> {
        let exchange = async {
            let (mut stream, mut reply) = (UnixStream::connect(&self.0).await?, Vec::new());
            stream.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
            stream.shutdown().await?;
            stream.read_to_end(&mut reply).await?;
            Ok(serde_json::from_slice(&reply)?)
        };
        timeout(RESPONSE_TIMEOUT, exchange).await.context("the fence does not answer")?
    }
}

impl Daemon for Client {
    const NAME: &str = "fence";
    const ENVIRONMENT: Option<&[&str]> = Some(&["COPPICE_LOG"]);
    const REPLACEABLE: bool = true;

    async fn connect(socket: &Path) -> Result<Self> {
        let client = Self(socket.to_owned());
        client.call(&Request::Show).await?;
        Ok(client)
    }

    async fn retire_if_unused(&self) -> Result<bool> {
        Ok(self.call(&Request::Retire).await?.held.is_empty())
    }
}
