//! Tells the scheduler how long a sandbox has been idle, for clients to see. No timer depends on it.
//!
//! A sandbox is idle as `idle_suspend_s` has it: no request is open, and no command keeps it awake.
//! One whose gate is closed, because it is paused or has failed, is idle too. Only the start and the
//! end of an idle time are reported, and the guest is not asked again until a request has come.

use std::{convert::Infallible, time::Duration};

use coppice_proto::cluster::{
    Assignment, State,
    sandbox_report::{IdleTime, Payload},
};
use tokio::time::{sleep, timeout, timeout_at};

use super::RequestGate;
use crate::reconciler::context::Context;

/// A shorter break is not reported, so that a sandbox in use sends no reports.
const MIN_IDLE_TIME: Duration = Duration::from_secs(10);
/// A guest that does not answer in this time is asked again later.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Notes in the gate when a running sandbox falls idle. `is_idle_for` asks the guest whether no
/// command has kept it awake for that long. This may be dropped and called again.
pub async fn detect<F: Future<Output = bool>>(
    gate: &RequestGate,
    is_idle_for: impl Fn(Duration) -> F,
) -> Infallible {
    let mut idle_since = gate.idle_since.subscribe();
    loop {
        // The sender is in the gate.
        _ = idle_since.wait_for(Option::is_none).await;
        sleep(MIN_IDLE_TIME.saturating_sub(gate.time_unused())).await;
        if !gate.unused_for(MIN_IDLE_TIME) {
            continue;
        }
        if timeout(ANSWER_TIMEOUT, is_idle_for(MIN_IDLE_TIME)).await == Ok(true) {
            gate.begin_idle_time_if_unused(MIN_IDLE_TIME);
        } else {
            sleep(MIN_IDLE_TIME).await;
        }
    }
}

/// Reports the start and the end of each idle time.
pub async fn report(context: &Context, of: &Assignment, gate: &RequestGate) -> Infallible {
    let is_adopted = of.settled() != State::Unspecified;
    let send = |idle_ms| context.reporter.report(of, Payload::IdleTime(IdleTime { idle_ms }));
    follow(gate, is_adopted, send).await
}

/// Sends the reports one by one, so that they arrive in order. An earlier process may have reported
/// an adopted VM as idle, so the first report takes that back.
async fn follow<F: Future>(
    gate: &RequestGate,
    is_adopted: bool,
    send: impl Fn(Option<u64>) -> F,
) -> Infallible {
    let (mut idle_since, mut is_reported) = (gate.idle_since.subscribe(), is_adopted);
    loop {
        let since = *idle_since.borrow_and_update();
        if let Some(since) = since
            && timeout_at(since + MIN_IDLE_TIME, idle_since.changed()).await.is_ok()
        {
            continue;
        }
        if since.is_some() || is_reported {
            send(since.and_then(|since| since.elapsed().as_millis().try_into().ok())).await;
            is_reported = since.is_some();
        }
        // The sender is in the gate.
        _ = idle_since.changed().await;
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::{Cell, RefCell},
        future::ready,
        sync::Arc,
    };

    use coppice_proto::Code;

    use super::*;
    use crate::reconciler::fakes;

    /// A running sandbox, and what its guest was asked and its scheduler told.
    struct Harness {
        gate: Arc<RequestGate>,
        has_awake_command: Cell<bool>,
        questions: Cell<u32>,
        reports: RefCell<Vec<Option<u64>>>,
    }

    impl Harness {
        async fn run(test: impl AsyncFnOnce(&Self)) {
            let (has_awake_command, questions, reports) = Default::default();
            let this = Self { gate: RequestGate::closed(), has_awake_command, questions, reports };
            this.gate.open(fakes::silent_link());
            let ask = |_| {
                this.questions.update(|count| count + 1);
                ready(!this.has_awake_command.get())
            };
            let send = |idle_ms| {
                this.reports.borrow_mut().push(idle_ms);
                ready(())
            };
            tokio::select! {
                never = detect(&this.gate, ask) => match never {},
                never = follow(&this.gate, false, send) => match never {},
                () = test(&this) => {}
            }
        }

        /// The reports of the next seconds.
        async fn reports_within(&self, seconds: u64) -> Vec<Option<u64>> {
            sleep(Duration::from_secs(seconds)).await;
            self.reports.take()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_start_and_the_end_of_an_idle_time_are_reported() {
        Harness::run(async |it| {
            for _ in 0..10 {
                drop(it.gate.enter().unwrap());
                assert_eq!(it.reports_within(9).await, []);
            }
            let _metrics = it.gate.enter_passive().unwrap();
            assert_eq!(it.reports_within(600).await, [Some(10_000)]);
            assert_eq!(it.questions.get(), 1);
            let _stream = it.gate.enter().unwrap();
            assert_eq!(it.reports_within(600).await, [None]);
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_that_keeps_the_guest_awake_counts_as_use() {
        Harness::run(async |it| {
            it.has_awake_command.set(true);
            assert_eq!(it.reports_within(605).await, []);
            it.has_awake_command.set(false);
            assert_eq!(it.reports_within(600).await, [Some(10_000)]);
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_leader_hears_the_whole_time_that_a_sandbox_has_been_paused() {
        Harness::run(async |it| {
            it.gate.close(Code::SandboxPaused.because("paused"));
            assert_eq!(it.reports_within(60).await, [Some(10_000)]);
            it.gate.idle_since.send_modify(|_| {});
            assert_eq!(it.reports_within(1).await, [Some(60_000)]);
            it.gate.open(fakes::silent_link());
            assert_eq!(it.reports_within(1).await, [None]);
        })
        .await;
    }
}
