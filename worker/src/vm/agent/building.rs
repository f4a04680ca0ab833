//! The calls with which a template is built. Their guest runs a tenant's code like any other.

use std::pin::pin;

use anyhow::{Context, Result};
use bytes::Bytes;
use coppice_proto::agent::{
    Defaults, Done, PathRequest, Segment, SettleRequest, Upload,
    layers_client::LayersClient,
    segment::{self, Connect},
    upload::{Part, Target},
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use super::{Agent, refusal};

/// What the guest makes of the bytes that it is sent.
#[derive(Clone, Copy)]
pub enum Destination {
    Layer,
    Copy,
    File,
}

impl Agent {
    /// With an empty `egress_root`, the guest's authorities stay as they are.
    pub async fn settle(&self, egress_root: String) -> Result<()> {
        self.layers().settle(SettleRequest { egress_root }).await.map(drop).map_err(refusal)
    }

    pub async fn adopt(&self, defaults: Defaults) -> Result<()> {
        self.control().adopt(defaults).await.map(drop).map_err(refusal)
    }

    /// Runs the template's start command, if it has one.
    pub async fn launch(&self) -> Result<()> {
        self.control().launch(Done {}).await.map(drop).map_err(refusal)
    }

    /// Succeeds only once `content` has ended well, since a layer's digest is known no sooner.
    pub async fn put(
        &self,
        destination: Destination,
        target: Target,
        content: impl Stream<Item = coppice_image::Result<Bytes>>,
    ) -> Result<()> {
        let (parts, queued) = mpsc::channel(2);
        let all = stream::iter([Part::Target(target)]).chain(ReceiverStream::new(queued));
        let all = all.map(|part| Upload { part: Some(part) });
        let send = async {
            let mut content = pin!(content);
            while let Some(piece) = content.try_next().await? {
                // A tar's reader stops before its padding.
                _ = parts.send(Part::Data(piece)).await;
            }
            _ = parts.send(Part::End(Done {})).await;
            anyhow::Ok(())
        };
        let receive = async {
            let answers = match destination {
                Destination::Layer => self.layers().apply_layer(all).await,
                Destination::Copy => self.layers().copy_in(all).await,
                Destination::File => self.workspace().write_file(all).await,
            };
            let mut answers = answers.map_err(refusal)?.into_inner();
            for _open_then_complete in 0..2 {
                answers.message().await.map_err(refusal)?.context("the agent hung up")?;
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(drop)
    }

    /// A tar of what the pattern matches.
    pub async fn copy_out(
        &self,
        pattern: &str,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Unpin + use<>> {
        let request = PathRequest { path: pattern.into(), user: "root".into() };
        let pieces = self.layers().copy_out(request).await.map_err(refusal)?.into_inner();
        Ok(pieces.map_ok(|data| data.bytes).map_err(refusal))
    }

    /// Succeeds if something listens on the port.
    pub async fn knock(&self, port: u32) -> Result<()> {
        let part = Some(segment::Part::Connect(Connect { port, skip_loopback: false }));
        let segments = stream::iter([Segment { part }]).chain(stream::pending());
        let mut answers = self.workspace().tunnel(segments).await.map_err(refusal)?.into_inner();
        answers.message().await.map_err(refusal)?.map(drop).context("the agent hung up")
    }

    fn layers(&self) -> LayersClient<Channel> {
        LayersClient::new(self.channel())
    }
}
