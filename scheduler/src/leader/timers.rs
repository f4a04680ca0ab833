//! Proposes a `Tick` whenever a timer in the ledger is due. The ledger has no clock of its own.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{context::Context, journal::Journal};
use crate::{
    raft::now_ms,
    stored::{CaptureIds, Command, Tick},
};

const SANDBOXES_PER_TICK: usize = 1024;
/// Timers that run out close together share an entry.
const MIN_TICK_INTERVAL: Duration = Duration::from_millis(50);
/// Timers follow the wall clock, which can jump while a sleep does not.
const MAX_SLEEP: Duration = Duration::from_secs(1);

pub async fn run(cx: Arc<Context>, events: Arc<Journal>) {
    let mut next_due = cx.replica.feed.next_due();
    loop {
        let due_ms = next_due.borrow_and_update().unwrap_or(u64::MAX);
        let left = Duration::from_millis(due_ms.saturating_sub(now_ms()));
        if !left.is_zero() {
            _ = timeout(left.min(MAX_SLEEP), next_due.changed()).await;
            continue;
        }
        events.wait_for_room().await;
        let due =
            cx.replica.read_local(|ledger| ledger.sandboxes.due(now_ms(), SANDBOXES_PER_TICK));
        let sandboxes = due.into_iter().map(|id| (id, CaptureIds::random())).collect();
        if let Err(error) = cx.replica.commit(Command::Tick(Tick { sandboxes })).await {
            tracing::error!(%error, "timers are held up");
            sleep(MAX_SLEEP).await;
        }
        sleep(MIN_TICK_INTERVAL).await;
    }
}
