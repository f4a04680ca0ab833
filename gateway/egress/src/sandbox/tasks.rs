//! Tasks that can be ended and waited for: a sandbox's, and among them each connection's.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub struct Tasks {
    cancelled: CancellationToken,
    own: TaskTracker,
    parent: Option<TaskTracker>,
}

impl Tasks {
    pub fn subgroup(&self) -> Self {
        let parent = Some(self.own.clone());
        Self { cancelled: self.cancelled.child_token(), own: TaskTracker::new(), parent }
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let cancelled = self.cancelled.clone();
        let counted = (self.own.token(), self.parent.as_ref().map(TaskTracker::token));
        // Boxed, or the task would have room for it twice over.
        let work = Box::pin(work);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = cancelled.cancelled() => {}
                _ = work => {}
            }
            drop(counted);
        });
    }

    pub fn cancel(&self) {
        self.cancelled.cancel();
        self.own.close();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.is_cancelled()
    }

    /// Waits until they are cancelled and have dropped all that they held.
    pub async fn ended(&self) {
        self.own.wait().await;
    }
}
