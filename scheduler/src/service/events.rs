//! The `EventLog` service, from which gateways list events and fill the audit log.

use coppice_proto::cluster::{
    EventPage, ListEventsRequest, TakeAuditEventsRequest, event_log_server::EventLog,
};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl EventLog for Service {
    async fn list_events(&self, request: Request<ListEventsRequest>) -> Reply<EventPage> {
        self.read(request, async |leader, call, it| leader.events.list(&call, it).await).await
    }

    async fn list_cluster_events(&self, request: Request<ListEventsRequest>) -> Reply<EventPage> {
        self.read(request, async |leader, call, it| leader.events.list_cluster(&call, it).await)
            .await
    }

    /// Runs as a read, since repeating it is harmless, and a handover must not wait for it.
    async fn take_audit_events(
        &self,
        request: Request<TakeAuditEventsRequest>,
    ) -> Reply<EventPage> {
        self.read(request, async |leader, _, it| leader.audit.take(it).await).await
    }
}
