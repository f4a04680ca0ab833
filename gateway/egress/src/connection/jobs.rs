//! Runs all that is done for one guest connection inside one task.
//!
//! A request passes from the guest's side to the server's and back. Within a task, that wakes no
//! other thread. And all of the connection's memory is taken and freed in one place, where it can
//! be measured.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{
    FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker,
};
use parking_lot::Mutex;

use crate::{heap, sandbox::Account};

/// How often jobs may wake each other before other connections get their turn.
const ROUNDS: usize = 16;
/// A smaller change is not worth the sandbox's lock.
const REPORTED_CHANGE: usize = 16 << 10;

type Job = BoxFuture<'static, ()>;

#[derive(Clone, Default)]
pub struct Jobs {
    new: Arc<Mutex<Vec<Job>>>,
}

impl Jobs {
    /// For use before [`Self::run`], or by another job.
    pub fn add(&self, work: impl Future + Send + 'static) {
        self.new.lock().push(Box::pin(work.map(drop)));
    }

    /// Ends when they all have. If it is dropped, so are they.
    pub fn run(self, account: Arc<Account>) -> impl Future<Output = ()> + Send {
        // Jobs hold `self`, so they are taken out at once: the task may never be polled.
        let mut running: FuturesUnordered<Job> = self.new.lock().drain(..).collect();
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(bell.clone());
        let (mut held, mut reported) = (0_usize, 0);
        poll_fn(move |cx| {
            bell.task.register(cx.waker());
            let (poll, growth) = heap::measure(|| self.poll(&mut running, &bell, &waker));
            held = held.saturating_add_signed(growth);
            if held.abs_diff(reported) >= REPORTED_CHANGE {
                account.set_heap(held);
                reported = held;
            }
            poll
        })
    }

    fn poll(&self, running: &mut FuturesUnordered<Job>, bell: &Bell, waker: &Waker) -> Poll<()> {
        let mut cx = Context::from_waker(waker);
        for _ in 0..ROUNDS {
            bell.state.store(POLLING, SeqCst);
            while let Poll::Ready(Some(())) = running.poll_next_unpin(&mut cx) {}
            let before = running.len();
            running.extend(self.new.lock().drain(..));
            if running.is_empty() {
                return Poll::Ready(());
            }
            if running.len() == before && bell.state.swap(WAITING, SeqCst) == POLLING {
                return Poll::Pending;
            }
        }
        bell.task.wake();
        Poll::Pending
    }
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Jobs {
    fn execute(&self, work: F) {
        self.add(work);
    }
}

const WAITING: u8 = 0;
const POLLING: u8 = 1;
const RUNG: u8 = 2;

/// Wakes the task, unless it is being polled: the runtime would take that for a yield, and call
/// another thread to take it over.
#[derive(Default)]
struct Bell {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, SeqCst) == WAITING {
            self.task.wake();
        }
    }
}
