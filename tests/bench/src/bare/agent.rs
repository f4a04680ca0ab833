//! One connection, straight to a guest's agent.

use std::{future, io, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_proto::{
    CommandId,
    agent::{
        Argv, CONTROL_LINK, Event, PORT, RunRequest, event::Kind, run_request::Program,
        workspace_client::WorkspaceClient,
    },
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpSocket, time::sleep};
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use super::Namespace;

/// When to open a second connection: well before the kernel retransmits a SYN. A guest that is only
/// slow still answers in order.
const SECOND_CONNECT_AFTER: Duration = Duration::from_millis(500);

pub struct Agent(WorkspaceClient<Channel>);

impl Agent {
    /// `None` if the first SYN was lost, which shows in a later one being answered before it.
    pub async fn connect(namespace: &Namespace) -> Result<Option<Self>> {
        let connect_once = async || {
            let socket = namespace.enter(|| Ok(TcpSocket::new_v4()?))?;
            socket.set_nodelay(true)?;
            let stream = socket.connect((CONTROL_LINK.guest_ip, PORT).into()).await;
            stream.context("connecting to the agent")
        };
        let second_attempt = async {
            sleep(SECOND_CONNECT_AFTER).await;
            connect_once().await
        };
        let mut stream = tokio::select! {
            biased;
            stream = connect_once() => Some(TokioIo::new(stream?)),
            later = second_attempt => return later.map(|_| None),
        };
        let once = tower::service_fn(move |_| {
            future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::ConnectionReset)))
        });
        let channel = Endpoint::from_static("http://agent").connect_with_connector(once).await?;
        Ok(Some(Self(WorkspaceClient::new(channel))))
    }

    pub async fn first_output(&mut self, argv: &[&str]) -> Result<()> {
        let mut events = self.start(argv).await?;
        while let Some(event) = events.message().await? {
            if let Some(Kind::Stdout(_)) = event.kind {
                return Ok(());
            }
        }
        bail!("{argv:?} printed nothing")
    }

    /// Runs a command that must succeed.
    pub async fn run(&mut self, argv: &[&str]) -> Result<()> {
        let mut events = self.start(argv).await?;
        while let Some(event) = events.message().await? {
            if let Some(Kind::Ended(exit)) = event.kind {
                ensure!(exit.code == Some(0), "{argv:?} failed: {exit:?}");
                return Ok(());
            }
        }
        bail!("the agent hung up on {argv:?}")
    }

    async fn start(&mut self, argv: &[&str]) -> Result<Streaming<Event>> {
        let items = argv.iter().map(|&word| word.to_owned()).collect();
        let request = RunRequest {
            id: CommandId::random().into(),
            program: Some(Program::Argv(Argv { items })),
            keep_awake: true,
            follow: true,
            ..RunRequest::default()
        };
        Ok(self.0.run(request).await?.into_inner())
    }
}
