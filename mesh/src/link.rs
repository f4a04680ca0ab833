//! A gRPC channel to one node.

use std::{
    fmt,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::{Status, body::Body, metadata::MetadataValue};
use tower::{Service, util::BoxCloneSyncService};

const UNSENT: &str = "coppice-unsent";

/// The transport of a generated gRPC client. Clones share a connection.
#[derive(Clone)]
pub struct Link(BoxCloneSyncService<Request<Body>, Response<Body>, Status>);

impl Link {
    pub fn new<S>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Status>,
        S: Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        Self(BoxCloneSyncService::new(service))
    }
}

impl Service<Request<Body>> for Link {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.call(request)
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Link(..)")
    }
}

/// The error for a call that was never sent, and is therefore safe to retry on another node.
pub fn unsent(why: impl Into<String>) -> Status {
    let mut status = Status::unavailable(why);
    status.metadata_mut().insert(UNSENT, MetadataValue::from_static("1"));
    status
}

/// Whether a call failed before it was sent.
pub fn was_unsent(status: &Status) -> bool {
    status.metadata().contains_key(UNSENT)
}
