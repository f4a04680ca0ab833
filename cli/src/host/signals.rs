//! The signals that ask a role to stop.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

const KINDS: [SignalKind; 3] =
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];

pub struct Signals([Signal; 3]);

impl Signals {
    pub fn catch() -> Result<Self> {
        let [interrupt, terminate, hangup] = KINDS.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    pub async fn next(&mut self) {
        self.next_kind().await;
    }

    pub async fn next_kind(&mut self) -> SignalKind {
        let arrivals = self.0.iter_mut().map(|it| Box::pin(it.recv()));
        let (_, index, _) = futures::future::select_all(arrivals).await;
        KINDS[index]
    }

    /// A token that the first of them cancels.
    pub fn into_token(mut self) -> CancellationToken {
        let stop = CancellationToken::new();
        let stopping = stop.clone();
        tokio::spawn(async move {
            self.next().await;
            stopping.cancel();
        });
        stop
    }
}
