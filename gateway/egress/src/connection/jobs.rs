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

use crate::{heap, sandbox::MemoryAccount};

/// How many times jobs may wake each other before other connections get their turn.
const ROUNDS: usize = 16;
/// A smaller change is not worth the sandbox's lock.
const REPORTED_CHANGE: usize = 16 << 10;

type Job = BoxFuture<'static, ()>;

#[derive(Clone, Default)]
pub struct Jobs {
    new: Arc<Mutex<Vec<Job>>>,
}

impl Jobs {
    /// Call this before [`Self::run`], or from another job.
    pub fn add(&self, work: impl Future + Send + 'static) {
        self.new.lock().push(Box::pin(work.map(drop)));
    }

    /// Runs the jobs until all have ended. Dropping the future drops them.
    pub fn run(self, account: Arc<MemoryAccount>) -> impl Future<Output = ()> + Send {
        // Jobs hold `self`, so they are taken out at once: the task may never be polled.
        let mut running: FuturesUnordered<Job> = self.new.lock().drain(..).collect();
        let task_waker = Arc::new(TaskWaker::default());
        let waker = Waker::from(task_waker.clone());
        let (mut held, mut reported) = (0_usize, 0);
        poll_fn(move |cx| {
            task_waker.task.register(cx.waker());
            let (poll, growth) = heap::measure(|| self.poll(&mut running, &task_waker, &waker));
            held = held.saturating_add_signed(growth);
            if held.abs_diff(reported) >= REPORTED_CHANGE {
                account.set_heap(held);
                reported = held;
            }
            poll
        })
    }

    fn poll(
        &self,
        running: &mut FuturesUnordered<Job>,
        task_waker: &TaskWaker,
        waker: &Waker,
    ) -> Poll<()> {
        let mut cx = Context::from_waker(waker);
        for _ in 0..ROUNDS {
            task_waker.state.store(POLLING, SeqCst);
            while let Poll::Ready(Some(())) = running.poll_next_unpin(&mut cx) {}
            let before = running.len();
            running.extend(self.new.lock().drain(..));
            if running.is_empty() {
                return Poll::Ready(());
            }
            if running.len() == before && task_waker.state.swap(WAITING, SeqCst) == POLLING {
                return Poll::Pending;
            }
        }
        task_waker.task.wake();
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
const WOKEN: u8 = 2;

/// Wakes the task, unless it is being polled. The runtime would treat that wake as a yield, and
/// wake another thread to take the task over.
#[derive(Default)]
struct TaskWaker {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == WAITING {
            self.task.wake();
        }
    }
}
