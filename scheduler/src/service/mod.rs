//! The gRPC services. Handlers translate and delegate to the leader.

mod fleet;
mod scheduler;

use std::{pin::pin, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    cluster::{fleet_server::FleetServer, scheduler_server::SchedulerServer},
};
use futures::{Stream, StreamExt, TryStreamExt, future::select, stream::BoxStream};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, transport::Server};
use tracing::Instrument;

use crate::{feed::stopping, leader::Leader};

/// Of an idempotency key, its digest, and the trace context, all of which are stored.
const CONTEXT_BYTES: usize = 255;
/// A peer that is frozen or cut off closes nothing, so it is pinged.
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_PATIENCE: Duration = Duration::from_secs(20);
/// How long peers have to take their last answers.
const FAREWELL: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Service {
    leader: Arc<Leader>,
    closing: CancellationToken,
}

pub async fn serve(
    leader: Arc<Leader>,
    listener: UnixListener,
    stop: CancellationToken,
) -> Result<(), tonic::transport::Error> {
    let closing = leader.stop.child_token();
    let _close_on_drop = closing.clone().drop_guard();
    let service = Service { leader, closing: closing.clone() };
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_PATIENCE))
        .add_service(SchedulerServer::new(service.clone()))
        .add_service(FleetServer::new(service))
        .serve_with_incoming_shutdown(UnixListenerStream::new(listener), closing.cancelled());
    let close = async {
        select(pin!(stop.cancelled()), pin!(closing.cancelled())).await;
        closing.cancel();
        tokio::time::sleep(FAREWELL).await;
    };
    tokio::select! {
        served = server => served,
        () = close => Ok(()),
    }
}

impl Service {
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
        let call = context(&request)?;
        let span =
            tracing::info_span!("call", tenant = call.tenant, traceparent = call.traceparent);
        let work = work(self.leader.clone(), call, request.into_inner()).instrument(span);
        let outcome = self.closing.run_until_cancelled(self.leader.detach(work)).await;
        Ok(Response::new(outcome.unwrap_or_else(|| Err(stopping()))?))
    }

    /// Ends in an error when the server closes, so that no reader takes a part for the whole.
    fn stream<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Response<Replies<T>> {
        let closing = self.closing.clone();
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
    if call.traceparent.len() > CONTEXT_BYTES {
        call.traceparent.clear();
    }
    Ok(call)
}
