//! The threads that receive requests and send replies.

use std::{
    collections::HashSet,
    fs::File,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use nix::errno::Errno;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{
    Queue,
    journal::{Journal, Slot},
    protocol::Request,
};
use crate::crash;

/// As many threads as there are queues may wait for the host's disk, and as many never do.
const THREADS_PER_QUEUE: usize = 2;

pub enum Reply {
    /// The kernel expects none.
    None,
    Now(Result<Bytes, Errno>),
    Later(BoxFuture<'static, Result<Bytes, Errno>>),
}

struct Session<H> {
    handler: H,
    journal: Journal,
    runtime: Handle,
}

/// Answers the requests that an earlier process left in `journal`, and serves new ones for the rest
/// of this process's life. The token is cancelled when the connection ends.
pub fn serve(
    queues: &'static [Queue],
    journal: File,
    handler: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> io::Result<CancellationToken> {
    // A request is in two slots from its copying until its buffer's next use.
    let mut seen = HashSet::new();
    let (journal, unanswered) = Journal::open(journal, |request| {
        for queue in queues {
            if queue.awaits(request.id)? && seen.insert(request.id) {
                return Ok(Some((queue, request.bytes.to_vec())));
            }
        }
        Ok(None)
    })?;
    let session = Arc::new(Session { handler, journal, runtime: Handle::current() });
    for (slot, (queue, bytes)) in unanswered {
        session.answer(queue, &Request::parse(&bytes).expect("it parsed before"), Some(slot));
    }

    let ended = CancellationToken::new();
    for queue in queues.iter().cycle().take(queues.len() * THREADS_PER_QUEUE) {
        let (buffer, session, ended) = (session.journal.buffer()?, session.clone(), ended.clone());
        thread::Builder::new().name("fuse".into()).spawn(move || {
            session.receive_all(queue, buffer);
            ended.cancel();
        })?;
    }
    Ok(ended)
}

impl<H: Fn(&Request) -> Reply + Send + Sync + 'static> Session<H> {
    fn receive_all(self: &Arc<Self>, queue: &'static Queue, buffer: &mut [u8]) {
        let _runtime = self.runtime.enter();
        loop {
            match queue.receive(buffer) {
                Ok(len) => match Request::parse(&buffer[..len]) {
                    Some(request) => self.answer(queue, &request, None),
                    None => tracing::error!(len, "the kernel sent a request that does not parse"),
                },
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) if !queue.is_connected() => return,
                Err(error) => crash("receive a request", &error),
            }
        }
    }

    /// A panic fails only its request. If it ended the process, each successor would replay the
    /// request and end too.
    fn answer(self: &Arc<Self>, queue: &'static Queue, request: &Request, slot: Option<Slot>) {
        let id = request.id;
        let send = move |result: Result<Bytes, Errno>| {
            queue.reply(id, result.as_deref().map_err(|errno| *errno));
        };
        let reply = catch_unwind(AssertUnwindSafe(|| (self.handler)(request)));
        match reply.unwrap_or(Reply::Now(Err(Errno::EIO))) {
            Reply::None => {}
            Reply::Now(result) => send(result),
            Reply::Later(work) => {
                let slot = slot.map_or_else(|| self.journal.keep(request), Ok);
                let slot = slot.unwrap_or_else(|error| crash("journal a request", &error));
                let session = self.clone();
                self.runtime.spawn(async move {
                    send(AssertUnwindSafe(work).catch_unwind().await.unwrap_or(Err(Errno::EIO)));
                    session.journal.release(slot);
                });
                return;
            }
        }
        if let Some(slot) = slot {
            self.journal.release(slot);
        }
    }
}
