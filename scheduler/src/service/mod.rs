//! The gRPC services. Handlers translate and delegate to the leader.

mod admin;
mod catalog;
mod disks;
mod events;
mod fleet;
mod members;
mod metering;
mod scheduler;
mod span;
mod tenant_settings;
mod volumes;
mod webhooks;

use std::{pin::pin, str::FromStr, sync::Arc};

use coppice_mesh::not_leader;
use coppice_proto::{
    Call, Code, Result,
    cluster::{
        admin_server::AdminServer, catalog_server::CatalogServer, event_log_server::EventLogServer,
        fleet_server::FleetServer, members_server::MembersServer, metering_server::MeteringServer,
        scheduler_server::SchedulerServer, tenant_settings_server::TenantSettingsServer,
        volume_heads_server::VolumeHeadsServer, volumes_server::VolumesServer,
        webhooks_server::WebhooksServer,
    },
    disks::disks_server::DisksServer,
};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, service::Routes};

use crate::{feed::stopping, leader::Leader, leadership::Leadership};

/// The length limit for an idempotency key, its digest, a trace context and a request id.
const CONTEXT_BYTES: usize = 255;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Service {
    leadership: Arc<Leadership>,
}

pub fn routes(leadership: Arc<Leadership>) -> Routes {
    let service = Service { leadership };
    Routes::new(service.leadership.member.clone().service())
        .add_service(MembersServer::new(service.clone()))
        .add_service(AdminServer::new(service.clone()))
        .add_service(SchedulerServer::new(service.clone()))
        .add_service(CatalogServer::new(service.clone()))
        .add_service(TenantSettingsServer::new(service.clone()))
        .add_service(EventLogServer::new(service.clone()))
        .add_service(MeteringServer::new(service.clone()))
        .add_service(DisksServer::new(service.clone()))
        .add_service(VolumesServer::new(service.clone()))
        .add_service(VolumeHeadsServer::new(service.clone()))
        .add_service(WebhooksServer::new(service.clone()))
        .add_service(FleetServer::new(service))
}

/// Parses an id that a call looks up. Nothing has a malformed id, so that is `not_found`.
fn lookup_id<Id: FromStr>(what: &str, text: &str) -> Result<Id> {
    text.parse().map_err(|_| Code::NotFound.because(format!("there is no {what} {text:.80}")))
}

impl Service {
    /// Redirects the caller to the leader. Use this only if the call has had no effect.
    fn redirect(&self) -> Status {
        not_leader(self.leadership.member.leader_endpoint().as_deref())
    }

    async fn leader(&self) -> Result<Arc<Leader>, Status> {
        self.leadership.leader().await.map(|(leader, _)| leader).map_err(|_| self.redirect())
    }

    /// Runs a call in a task of its own, so that it takes effect even if the caller hangs up.
    async fn run<In, Out, F>(
        &self,
        request: Request<In>,
        work: impl FnOnce(Arc<Leader>, Call, In) -> F,
    ) -> Reply<Out>
    where
        Out: Send + 'static,
        F: Future<Output = Result<Out>> + Send + 'static,
    {
        let mut call = context(&request)?;
        let (leader, _running) = self.leadership.leader().await.map_err(|_| self.redirect())?;
        let span = span::begin(&request, &mut call);
        // Box the future now, since each wrapper would otherwise hold a copy of its kilobytes.
        let work = Box::pin(work(leader.clone(), call, request.into_inner()));
        Ok(Response::new(leader.detach(span::within(span, work)).await?))
    }

    /// Runs a call that has no effect, and so can go to the next leader if the term ends.
    async fn read<In, Out, F: Future<Output = Result<Out>>>(
        &self,
        request: Request<In>,
        work: impl FnOnce(Arc<Leader>, Call, In) -> F,
    ) -> Reply<Out> {
        let leader = self.leader().await?;
        let mut call = Call::of(&request);
        let span = span::begin(&request, &mut call);
        let work = Box::pin(work(leader.clone(), call, request.into_inner()));
        match leader.stop.run_until_cancelled(span::within(span, work)).await {
            Some(Ok(answer)) => Ok(Response::new(answer)),
            Some(Err(error)) if !leader.replica.is_over() => Err(error.into()),
            _ => Err(self.redirect()),
        }
    }

    /// Wraps a stream so that it fails when the term ends. A reader then cannot mistake a part for
    /// the whole.
    fn stream<T: Send + 'static>(
        &self,
        leader: &Leader,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Response<Replies<T>> {
        let closing = leader.stop.clone();
        let until_closed = async_stream::try_stream! {
            let mut items = pin!(items);
            loop {
                let next = closing.run_until_cancelled(items.next()).await;
                let Some(item) = next.ok_or_else(stopping)? else { break };
                yield item?;
            }
        };
        Response::new(until_closed.map_err(|error: coppice_proto::Error| error.into()).boxed())
    }
}

fn context<T>(request: &Request<T>) -> Result<Call> {
    let mut call = Call::of(request);
    let longest = call.idempotency.as_ref().map(|claim| claim.key.len().max(claim.digest.len()));
    if longest > Some(CONTEXT_BYTES) {
        let message = format!("an idempotency key may be at most {CONTEXT_BYTES} bytes");
        return Err(Code::InvalidRequest.because(message));
    }
    if call.traceparent.len().max(call.request_id.len()) > CONTEXT_BYTES {
        (call.traceparent, call.request_id) = Default::default();
    }
    Ok(call)
}
