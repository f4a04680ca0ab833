//! A group of tasks that can be cancelled and awaited. A sandbox has one, with a subgroup for each
//! connection.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub struct TaskGroup {
    cancelled: CancellationToken,
    own: TaskTracker,
    parent: Option<TaskTracker>,
}

impl TaskGroup {
    pub fn subgroup(&self) -> Self {
        let parent = Some(self.own.clone());
        Self { cancelled: self.cancelled.child_token(), own: TaskTracker::new(), parent }
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let cancelled = self.cancelled.clone();
        let counted = (self.own.token(), self.parent.as_ref().map(TaskTracker::token));
        // Box the future, or the task would hold two copies of its state.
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
