//! One mount's session: the rules of the protocol that hold for every back end.
//!
//! A guest repeats each request that has had no reply, after a reconnection and after a restore. It
//! has one change in flight, so the reply to the last one is all that is needed to run each once.
//!
//! A snapshot must pair the guest's memory with the session as that memory knows it. While the
//! session is [`Frozen`] it answers nothing that would alter it. So each request that the paused
//! guest has sent is either part of the saved session, or unanswered and repeated later.

use std::{pin::pin, sync::Arc, time::Duration};

use coppice_proto::volumes::{self, Reply, Request, reply::Outcome, request::Operation};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, OwnedRwLockWriteGuard, RwLock};
use tokio::time::timeout;

use crate::connection::ConnectionSlot;
use crate::{Backend, Errno, Origin, SavedSession, validate};

/// How long a freeze waits for a request, which may be waiting for a bucket that a tenant controls.
const PREEMPT_AFTER: Duration = Duration::from_secs(2);

pub struct Session {
    backend: Arc<dyn Backend>,
    is_read_only: bool,
    state: Arc<Mutex<State>>,
    /// Held by the one change that is running.
    changing: tokio::sync::Mutex<()>,
    /// Shared by the requests that alter the session, and taken whole by [`Frozen`].
    gate: Arc<RwLock<()>>,
    preempted: Notify,
    pub(crate) connection: ConnectionSlot,
}

/// The content of [`SavedSession::state`].
#[derive(Clone, Message)]
struct State {
    #[prost(message, optional, tag = "1")]
    last_change: Option<Reply>,
    /// A back end reports a dropped change to one `Sync` only, so that reply must not be lost.
    #[prost(message, optional, tag = "2")]
    failed_sync: Option<Reply>,
    /// What the guest has yet to learn. Its next request shows that it has read the `Hello`.
    #[prost(enumeration = "Origin", tag = "3")]
    origin: i32,
}

impl Session {
    /// `saved` is what the guest's snapshot holds of this mount. The back end must have it too.
    pub fn new(
        backend: Arc<dyn Backend>,
        is_read_only: bool,
        origin: Origin,
        saved: Option<&SavedSession>,
    ) -> Arc<Self> {
        let state = State::restored(saved, origin);
        Arc::new(Self {
            backend,
            is_read_only,
            state: Arc::new(state.into()),
            changing: Default::default(),
            gate: Arc::default(),
            preempted: Notify::new(),
            connection: ConnectionSlot::default(),
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Answers a guest's request. It is safe to cancel.
    pub async fn answer(&self, request: Request) -> Reply {
        let Request { id, now, operation } = request;
        let reply = |outcome: Result<_, Errno>| Reply {
            id,
            outcome: outcome.unwrap_or_else(|errno| Some(Outcome::Errno(errno as i32))),
        };
        self.state.lock().set_origin(Origin::Continued);
        let Some(operation) = operation else { return reply(Err(Errno::ENOSYS)) };
        let (is_change, is_sync) = (operation.is_change(), matches!(operation, Operation::Sync(_)));
        let (outcome, _turn) = loop {
            let turn = self.admit(&operation).await;
            if let Some(earlier) = self.state.lock().reply_to(id) {
                return earlier;
            }
            tokio::select! {
                biased;
                outcome = self.perform(operation.clone(), now) => break (outcome, turn),
                () = self.preempted.notified(), if alters_session(&operation) => {}
            }
        };
        let has_failed = outcome.is_err();
        let reply = reply(outcome);
        if is_change {
            self.state.lock().last_change = Some(reply.clone());
        } else if is_sync && has_failed {
            self.state.lock().failed_sync = Some(reply.clone());
        }
        reply
    }

    /// Performs an operation for a caller on the host, which never repeats one.
    pub async fn call(&self, operation: Operation, now: i64) -> Result<Option<Outcome>, Errno> {
        let _turn = self.admit(&operation).await;
        self.perform(operation, now).await
    }

    /// Waits until every change so far is committed.
    pub async fn sync(&self) -> Result<(), Errno> {
        self.call(Operation::Sync(volumes::Sync {}), 0).await.map(drop)
    }

    /// Waits for the requests that are altering the session, and holds back any others. Reads go on.
    /// A guest's request that takes too long is cancelled, and starts again after the thaw.
    pub async fn freeze(&self) -> Frozen {
        let mut gate = pin!(self.gate.clone().write_owned());
        let _gate = loop {
            match timeout(PREEMPT_AFTER, &mut gate).await {
                Ok(gate) => break gate,
                Err(_) => self.preempted.notify_waiters(),
            }
        };
        Frozen { backend: self.backend.clone(), state: self.state.clone(), _gate }
    }

    pub(crate) fn origin(&self) -> Origin {
        self.state.lock().origin()
    }

    /// Waits until the operation may run, and returns the locks to hold meanwhile.
    async fn admit(&self, operation: &Operation) -> impl Send + use<'_> {
        let changing = if operation.is_change() { Some(self.changing.lock().await) } else { None };
        (changing, if alters_session(operation) { Some(self.gate.read().await) } else { None })
    }

    async fn perform(&self, operation: Operation, now: i64) -> Result<Option<Outcome>, Errno> {
        validate::require(!(self.is_read_only && operation.is_change()), Errno::EROFS)?;
        validate::check(&operation)?;
        self.backend.call(operation, now).await
    }
}

fn alters_session(operation: &Operation) -> bool {
    operation.is_change() || matches!(operation, Operation::Open(_) | Operation::Close(_))
}

impl SavedSession {
    /// The origin of a session that starts from this one, given what has happened `since`. An
    /// earlier restore or loss still counts if the guest never heard of it.
    pub fn origin(&self, since: Origin) -> Origin {
        State::restored(Some(self), since).origin()
    }

    /// What to save of a session that was to start from `saved` with `origin`, and never opened.
    pub fn unopened(saved: Option<&Self>, origin: Origin) -> Self {
        let state = State::restored(saved, origin).encode_to_vec().into();
        Self { state, ..saved.cloned().unwrap_or_default() }
    }
}

impl State {
    fn restored(saved: Option<&SavedSession>, origin: Origin) -> Self {
        let saved = saved.and_then(|saved| Self::decode(saved.state.clone()).ok());
        let origin = match (saved.as_ref().map(Self::origin), origin) {
            (Some(untold @ Origin::Lost), _) | (Some(untold), Origin::Continued) => untold,
            _ => origin,
        };
        Self { origin: origin.into(), ..saved.unwrap_or_default() }
    }

    fn reply_to(&self, id: u64) -> Option<Reply> {
        self.last_change.iter().chain(&self.failed_sync).find(|reply| reply.id == id).cloned()
    }
}

/// A session that does not change. Keep this until the guest has been paused and
/// [`Frozen::save`] has returned, in either order.
pub struct Frozen {
    backend: Arc<dyn Backend>,
    state: Arc<Mutex<State>>,
    _gate: OwnedRwLockWriteGuard<()>,
}

impl Frozen {
    /// Commits the session's changes, and stores the rest of it. If nothing has changed since the
    /// last save, it makes no request. It waits while the store is away, and is safe to cancel.
    pub async fn save(&self) -> Result<SavedSession, Errno> {
        let saved = self.backend.save().await?;
        Ok(SavedSession { state: self.state.lock().encode_to_vec().into(), ..saved })
    }
}
