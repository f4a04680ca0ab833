//! Makes each change happen once.
//!
//! A request to the bucket cannot be taken back. So a change runs in a task of its own, and if its
//! call is dropped, the repeat of that call gets the same outcome, even after a restore.
//!
//! The tenant controls the bucket, and must not be able to hold up a snapshot. So a snapshot aborts a
//! change that does not end soon, and the repeat starts it again.

use std::time::Duration;

use bytes::Bytes;
use coppice_proto::volumes::{Reply, Request, reply::Outcome, request::Operation};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, ready};
use prost::Message;
use tokio::{task::AbortHandle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{BucketBackend, Result};
use crate::Errno;

/// How long a snapshot waits for a change that would be costly to start again.
const PATIENCE: Duration = Duration::from_secs(10);

/// A change whose outcome has not been returned yet.
#[derive(Clone)]
pub(super) struct PendingChange {
    call: Request,
    /// Gives `None` if the task was aborted.
    outcome: Shared<BoxFuture<'static, Option<Result<Option<Outcome>>>>>,
    task: Option<AbortHandle>,
}

/// An unanswered change that has ended. Snapshots store this.
#[derive(Clone, Message)]
pub(super) struct FinishedChange {
    #[prost(message, required, tag = "1")]
    call: Request,
    #[prost(message, required, tag = "2")]
    reply: Reply,
}

impl From<FinishedChange> for PendingChange {
    fn from(FinishedChange { call, reply }: FinishedChange) -> Self {
        Self { call, outcome: ready(Some(Ok(reply.outcome))).boxed().shared(), task: None }
    }
}

impl BucketBackend {
    pub(super) async fn change(&self, operation: Operation, now: i64) -> Result<Option<Outcome>> {
        let call = identify(&operation, now);
        let earlier = self.unanswered.lock().clone();
        let repeated = match earlier {
            Some(earlier) => earlier.outcome.await.filter(|_| earlier.call == call),
            None => None,
        };
        let outcome = if repeated.is_some() {
            repeated
        } else {
            let mount = self.mount.clone();
            let running = tokio::spawn(async move { mount.perform(&operation, now).await });
            let task = Some(running.abort_handle());
            let outcome = AbortOnDropHandle::new(running).map(Result::ok).boxed().shared();
            *self.unanswered.lock() = Some(PendingChange { call, outcome: outcome.clone(), task });
            outcome.await
        };
        *self.unanswered.lock() = None;
        outcome.unwrap_or(Err(Errno::EIO))
    }

    pub(super) async fn wait_for_change(&self) {
        let Some(change) = self.unanswered.lock().clone() else { return };
        change.outcome.await;
    }

    /// Returns once no change is running, with the unanswered one if that succeeded.
    pub(super) async fn settle(&self) -> Option<FinishedChange> {
        let PendingChange { call, outcome, task } = self.unanswered.lock().clone()?;
        let is_resumable = self.mount.partial_upload.lock().is_some();
        if !is_resumable && self.mount.s3.transport.failure().is_none() {
            _ = timeout(PATIENCE, outcome.clone()).await;
        }
        task.iter().for_each(AbortHandle::abort);
        Some(FinishedChange { call, reply: Reply { id: 0, outcome: outcome.await?.ok()? } })
    }
}

/// A write is known by its time, its offset and its file's version, so its data is left out.
fn identify(operation: &Operation, now: i64) -> Request {
    let mut operation = operation.clone();
    if let Operation::Write(write) = &mut operation {
        write.data = Bytes::new();
    }
    Request { id: 0, now, operation: Some(operation) }
}
