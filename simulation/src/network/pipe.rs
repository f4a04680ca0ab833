//! A request's or an answer's body on its way from one process to another.

use std::{future::ready, pin::pin};

use async_stream::stream;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{select, sync::mpsc};
use tonic::{Status, body::Body};

use super::Path;

/// Stands for HTTP/2's window.
const FRAMES_IN_FLIGHT: usize = 64;

/// `None` is the body's proper end. A channel that closes without it has lost its sender.
type Item = Option<Result<Frame<Bytes>, Status>>;

pub struct Payload {
    /// What the body held when it was sent.
    first: Vec<Frame<Bytes>>,
    /// What a stream sends later.
    rest: Option<mpsc::Receiver<Item>>,
}

impl Payload {
    /// Call this in the sender's process, so that a stream dies with that process.
    pub fn send(mut body: Body, path: Path) -> Self {
        let mut first = Vec::new();
        let failure = loop {
            match body.frame().now_or_never() {
                Some(Some(Ok(frame))) => first.push(frame),
                Some(Some(Err(status))) => break Some(status),
                Some(None) => return Self { first, rest: None },
                None => break None,
            }
        };
        let (sender, rest) = mpsc::channel(FRAMES_IN_FLIGHT);
        tokio::spawn(async move {
            let pump = async {
                while failure.is_none()
                    && let Some(frame) = body.frame().await
                {
                    _ = sender.send(Some(frame)).await;
                }
                _ = sender.send(failure.map(Err)).await;
            };
            let hung_up = async {
                sender.closed().await;
                path.reversed().transmit().await;
            };
            select! {
                () = pump => {}
                () = hung_up => {}
                () = path.timed_out() => {}
            }
        });
        Self { first, rest: Some(rest) }
    }

    /// A stream cannot be copied.
    pub fn copy(&self) -> Option<Self> {
        let data = |frame: &Frame<Bytes>| frame.data_ref().cloned().map(Frame::data);
        self.rest
            .is_none()
            .then(|| Self { first: self.first.iter().filter_map(data).collect(), rest: None })
    }

    pub fn open(self, path: Path) -> Body {
        let first = stream::iter(self.first).map(Ok::<_, Status>);
        let Some(mut rest) = self.rest else { return Body::new(StreamBody::new(first)) };
        let rest = stream! {
            let mut timed_out = pin!(path.timed_out());
            loop {
                let arrival = async {
                    let item = rest.recv().await;
                    path.transmit().await;
                    item
                };
                match select! { item = arrival => item, () = &mut timed_out => None } {
                    Some(item) => yield item,
                    None => break yield Some(Err(lost(&path.from))),
                }
            }
        };
        let rest = rest.take_while(|item| ready(item.is_some())).filter_map(ready);
        Body::new(StreamBody::new(first.chain(rest)))
    }
}

pub fn lost(other: &str) -> Status {
    Status::unavailable(format!("lost the connection to {other}"))
}
