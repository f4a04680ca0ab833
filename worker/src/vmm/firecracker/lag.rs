//! Counts the vCPU replies that Firecracker has left unread.
//!
//! For a pause, a resume or a save, it sends each vCPU a message and takes the next answer from
//! that vCPU's queue. After 30 s it gives up, and a vCPU can wait longer than that for a page. The
//! late answer is then taken for the next message's, and so on for the rest of the VMM's life.
//! Messages still take effect. But calls fail that did not, and a save can succeed with the
//! registers of an earlier one.

use std::{fs::File, path::PathBuf, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

/// A call that ends sooner has not given up on any vCPU.
const FAST_CALL: Duration = Duration::from_secs(25);

/// An upper bound on the unread replies of any vCPU. It is stored as the length of a file, so that
/// the next worker process knows it too. That needs no sync, since a host crash ends the VM.
pub struct ResponseLag(pub PathBuf);

impl ResponseLag {
    /// Makes a pause or resume call. The devices obey at once, and a stalled vCPU when its wait
    /// ends. A vCPU may miss a pause that came behind a resume in the same wait, until a save wakes
    /// it again.
    pub async fn change_state(&self, call: impl Future<Output = Result<()>>) -> Result<()> {
        // At the first wrong answer, Firecracker leaves those of the other vCPUs unread.
        self.count(call, Duration::ZERO).await.or_else(ignore_lag_error)
    }

    /// Drains the stale replies with `spare` saves, and then makes the `real` one.
    pub async fn save<F: Future<Output = Result<()>>>(
        &self,
        spare: impl Fn() -> F,
        real: F,
    ) -> Result<()> {
        let mut spares = 0;
        while spares < self.file()?.metadata()?.len() {
            self.count(spare(), FAST_CALL).await.or_else(ignore_lag_error)?;
            spares += 1;
        }
        self.count(real, FAST_CALL).await
    }

    /// Makes a call. It adds to the lag unless it succeeds, or fails in less than `harmless`.
    async fn count(
        &self,
        call: impl Future<Output = Result<()>>,
        harmless: Duration,
    ) -> Result<()> {
        let file = self.file()?;
        let (before, start) = (file.metadata()?.len(), Instant::now());
        file.set_len(before + 1)?;
        let outcome = call.await;
        if outcome.is_ok() || start.elapsed() < harmless {
            file.set_len(before)?;
        }
        outcome
    }

    fn file(&self) -> Result<File> {
        Ok(File::options().append(true).create(true).open(&self.0)?)
    }
}

/// Ignores Firecracker's errors for a missing or a wrong reply.
fn ignore_lag_error(error: anyhow::Error) -> Result<()> {
    let messages = ["Failed to message the vCPUs", "Vcpu is in unexpected state"];
    let text = error.to_string();
    if messages.iter().any(|it| text.contains(it)) { Ok(()) } else { Err(error) }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::VecDeque};

    use anyhow::{anyhow, ensure};
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use tokio::time::{sleep, timeout};

    use super::*;

    const VCPU_TIMEOUT: Duration = Duration::from_secs(30);

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Answer {
        Paused,
        Resumed,
        /// In the pause of that number.
        Saved(u32),
    }

    #[derive(Default)]
    struct Vcpu {
        answers: VecDeque<Answer>,
        /// How many of them it has yet to give.
        pending: usize,
        /// For how many more calls.
        stalled: u32,
    }

    #[derive(Default)]
    struct Model {
        vcpus: Vec<Vcpu>,
        calls: u32,
        saved: Vec<Answer>,
    }

    impl Model {
        /// Returns the answers that were read, and whether it gave up on one.
        fn exchange(&mut self, answer: Answer) -> (Vec<Answer>, bool) {
            self.calls += 1;
            for vcpu in &mut self.vcpus {
                vcpu.answers.push_back(answer);
                vcpu.pending = if vcpu.stalled > 0 { vcpu.pending + 1 } else { 0 };
                vcpu.stalled = vcpu.stalled.saturating_sub(1);
            }
            let mut read = Vec::new();
            for vcpu in &mut self.vcpus {
                if vcpu.answers.len() == vcpu.pending {
                    return (read, true);
                }
                read.extend(vcpu.answers.pop_front());
                if !matches!(answer, Answer::Saved(_)) && read.last() != Some(&answer) {
                    break;
                }
            }
            (read, false)
        }
    }

    async fn call(model: &RefCell<Model>, answer: Answer) -> Result<()> {
        let (read, gave_up) = model.borrow_mut().exchange(answer);
        if gave_up {
            sleep(VCPU_TIMEOUT).await;
        }
        if let Answer::Saved(_) = answer {
            let fit = !gave_up && read.iter().all(|it| matches!(it, Answer::Saved(_)));
            ensure!(fit, "Cannot save the microVM state: Vcpu is in unexpected state.");
            model.borrow_mut().saved = read;
        } else {
            let fit = !gave_up && read.iter().all(|it| *it == answer);
            ensure!(fit, "Internal VMM error: Failed to message the vCPUs.");
        }
        Ok(())
    }

    fn machine(vcpus: usize) -> (tempfile::TempDir, ResponseLag, RefCell<Model>) {
        let dir = tempfile::tempdir().unwrap();
        let lag = ResponseLag(dir.path().join("lag"));
        let vcpus = (0..vcpus).map(|_| Vcpu::default()).collect();
        (dir, lag, RefCell::new(Model { vcpus, ..Model::default() }))
    }

    async fn freeze(lag: &ResponseLag, model: &RefCell<Model>, round: u32) -> Result<()> {
        lag.change_state(call(model, Answer::Paused)).await?;
        let save = || call(model, Answer::Saved(round));
        lag.save(save, save()).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_save_has_current_registers_after_any_stalls_and_cancelled_calls() {
        for seed in 0..200 {
            let mut rng = StdRng::seed_from_u64(seed);
            let vcpus = rng.random_range(1..=4);
            let (_dir, lag, model) = machine(vcpus);
            for round in 0..10 {
                if rng.random_bool(0.3) {
                    model.borrow_mut().vcpus[rng.random_range(0..vcpus)].stalled =
                        rng.random_range(1..5);
                }
                let deadline = VCPU_TIMEOUT * rng.random_range(0..4) + VCPU_TIMEOUT / 2;
                if let Ok(outcome) = timeout(deadline, freeze(&lag, &model, round)).await {
                    outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    let saved = &model.borrow().saved;
                    assert_eq!(*saved, vec![Answer::Saved(round); vcpus], "seed {seed}");
                }
                lag.change_state(call(&model, Answer::Resumed)).await.unwrap();
            }
        }
    }

    #[tokio::test]
    async fn a_vmm_that_never_gave_up_is_asked_nothing_twice() {
        let (_dir, lag, model) = machine(2);
        for round in 0..3 {
            freeze(&lag, &model, round).await.unwrap();
            lag.change_state(call(&model, Answer::Resumed)).await.unwrap();
        }
        assert_eq!(model.borrow().calls, 9);
    }

    #[tokio::test]
    async fn other_failures_are_passed_on() {
        let (_dir, lag, _) = machine(1);
        let fail = |why: &'static str| async move { Err(anyhow!(why)) };
        assert_eq!(lag.change_state(fail("hung up")).await.unwrap_err().to_string(), "hung up");
        let error = lag.save(|| fail("no space"), fail("not reached")).await.unwrap_err();
        assert_eq!(error.to_string(), "no space");
    }
}
