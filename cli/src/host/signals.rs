//! The signals that ask a role to stop.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub struct Signals([Signal; 3]);

impl Signals {
    pub fn catch() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let [interrupt, terminate, hangup] = kinds.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    pub async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|it| Box::pin(it.recv()))).await;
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
