//! Lists the steps of a sandbox that its scheduler does not yet have.

use std::sync::Arc;

use coppice_proto::{
    Call,
    cluster::{Empty, PendingSteps, timeline_server::Timeline},
};
use tonic::{Request, Response, Status};

use crate::reconciler::Reconciler;

pub struct TimelineService {
    pub reconciler: Arc<Reconciler>,
}

#[tonic::async_trait]
impl Timeline for TimelineService {
    async fn list_pending_steps(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<PendingSteps>, Status> {
        let timeline = self.reconciler.timeline(&Call::of(&request))?;
        Ok(Response::new(timeline.map(|it| it.pending_steps()).unwrap_or_default()))
    }
}
