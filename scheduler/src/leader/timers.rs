//! Tells the ledger the time, when it has something due.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::context::Context;
use crate::{
    raft::now_ms,
    stored::{Command, Mint, Tick},
};

const SANDBOXES_PER_TICK: usize = 1024;
/// Timers that run out close together share an entry.
const BETWEEN_TICKS: Duration = Duration::from_millis(50);
/// Timers follow the wall clock, which can jump while a sleep does not.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub async fn run(cx: Arc<Context>) {
    let mut next_due = cx.replica.feed.next_due();
    loop {
        let due_ms = next_due.borrow_and_update().unwrap_or(u64::MAX);
        let left = Duration::from_millis(due_ms.saturating_sub(now_ms()));
        if !left.is_zero() {
            _ = timeout(left.min(LONGEST_SLEEP), next_due.changed()).await;
            continue;
        }
        let due = cx.replica.peek(|ledger| ledger.sandboxes.due(now_ms(), SANDBOXES_PER_TICK));
        let sandboxes = due.into_iter().map(|id| (id, Mint::random())).collect();
        if let Err(error) = cx.replica.commit(Command::Tick(Tick { sandboxes })).await {
            tracing::error!(%error, "timers are held up");
            sleep(LONGEST_SLEEP).await;
        }
        sleep(BETWEEN_TICKS).await;
    }
}
