//! A node's process: a tokio runtime of its own, whose time moves only when it is told to.
//! Dropping one is `kill -9`.

use std::{sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    time::{Instant, advance, sleep_until},
};

pub struct Process {
    runtime: Runtime,
    gate: Arc<BlockingGate>,
    /// The runtime's time after its last turn, and its machine's uptime then.
    reached: (Instant, Duration),
}

impl Process {
    pub fn new(uptime: Duration) -> Self {
        let gate = Arc::new(BlockingGate::default());
        let [spawned, started, stopped, idle] = [(); 4].map(|()| gate.clone());
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .max_blocking_threads(1)
            .thread_keep_alive(Duration::ZERO)
            // The only hook that runs on the thread that spawns.
            .thread_name_fn(move || {
                spawned.set(ThreadState::Waiting);
                "blocking".into()
            })
            .on_thread_start(move || started.wait_for(ThreadState::Working))
            .on_thread_stop(move || stopped.set(ThreadState::Absent))
            .on_thread_park(move || idle.drain())
            .build()
            .expect("a runtime with no I/O needs nothing of the system");
        let reached = (runtime.block_on(async { Instant::now() }), uptime);
        Self { runtime, gate, reached }
    }

    pub fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    /// Runs all that is due by `uptime`. Whatever was due more than `turn` before that was missed
    /// while the process stood still, and happens late.
    pub fn run_until(&mut self, uptime: Duration, turn: Duration) {
        let elapsed = uptime - self.reached.1;
        let deadline = self.reached.0 + elapsed;
        self.runtime.block_on(async {
            if elapsed > 2 * turn {
                advance(elapsed - turn).await;
            }
            sleep_until(deadline).await;
        });
        self.gate.drain();
        self.reached = (deadline, uptime);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Destructors may spawn blocking work, and the runtime waits for its thread.
        *self.gate.state.lock() = ThreadState::Closing;
    }
}

/// Lets `spawn_blocking`'s thread work only while the runtime's stands still, so that the two
/// cannot race.
#[derive(Default)]
struct BlockingGate {
    state: Mutex<ThreadState>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ThreadState {
    #[default]
    Absent,
    Waiting,
    Working,
    Closing,
}

impl BlockingGate {
    fn set(&self, next: ThreadState) {
        let mut state = self.state.lock();
        if *state != ThreadState::Closing {
            *state = next;
        }
        self.changed.notify_all();
    }

    fn wait_for(&self, wanted: ThreadState) {
        let is_other = |state: &mut ThreadState| *state != wanted && *state != ThreadState::Closing;
        self.changed.wait_while(&mut self.state.lock(), is_other);
    }

    fn drain(&self) {
        if *self.state.lock() == ThreadState::Waiting {
            self.set(ThreadState::Working);
            self.wait_for(ThreadState::Absent);
        }
    }
}
