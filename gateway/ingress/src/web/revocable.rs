//! Bodies that fail when the request's key or token is revoked.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use coppice_proto::Error;
use futures::{FutureExt, future::BoxFuture};
use hyper::body::{Frame, SizeHint};

use crate::service::Caller;

/// Wraps a body so that it fails as soon as the caller's access ends.
pub fn revocable(body: Body, caller: &Caller) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::new(Revocable { body, ended: caller.ended().fuse().boxed() })
}

/// Like [`revocable`], but a response that is already complete is still sent, since its call has
/// taken effect.
pub fn revocable_response(body: Body, caller: &Caller) -> Body {
    if body.size_hint().exact().is_some() { body } else { revocable(body, caller) }
}

struct Revocable {
    body: Body,
    ended: BoxFuture<'static, Error>,
}

impl HttpBody for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if let Poll::Ready(error) = self.ended.poll_unpin(cx) {
            self.body = Body::empty();
            return Poll::Ready(Some(Err(axum::Error::new(error))));
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
