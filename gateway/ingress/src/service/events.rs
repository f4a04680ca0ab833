//! The log of lifecycle events, which the leader keeps.

use coppice_proto::{
    Call, Result,
    cluster::{EventPage, ListEventsRequest, TakeAuditEventsRequest},
};

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call, scheduler_reply},
};

pub struct Events {
    pub(super) leader: Leader,
}

impl Events {
    /// The events of the caller's tenant that its key reaches.
    pub async fn list(&self, caller: &Caller, request: ListEventsRequest) -> Result<EventPage> {
        call!(self.leader.event_log().list_events, caller, RetryPolicy::Always, request).await
    }

    /// The events of every tenant, and those of the workers.
    pub async fn list_cluster(
        &self,
        caller: &Caller,
        request: ListEventsRequest,
    ) -> Result<EventPage> {
        caller.require_admin()?;
        call!(self.leader.event_log().list_cluster_events, caller, RetryPolicy::Always, request)
            .await
    }

    /// Waits briefly for events that belong in this gateway's audit log.
    pub async fn take_for_audit(&self, request: TakeAuditEventsRequest) -> Result<EventPage> {
        let request = Call::default().request(request);
        scheduler_reply(self.leader.event_log().take_audit_events(request).await)
    }
}
