//! The volume server's services, as the worker offers them to the rest of the cluster. Tickets and
//! file calls pass through as bytes, and are never decoded here.

use std::{
    convert::Infallible,
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
};

use coppice_proto::{
    Code,
    cluster::{
        Empty, PinnedObjects,
        volume_files_server::VolumeFilesServer,
        volume_pins_server::{VolumePins, VolumePinsServer},
        volume_tickets_server::VolumeTicketsServer,
    },
};
use futures::{StreamExt, future::BoxFuture, stream, stream::BoxStream};
use http::{Request, Response};
use tonic::{Status, body::Body, server::NamedService, service::Routes};
use tower::{Service, ServiceExt};

use super::VolumeServer;
use crate::error::explain;

/// Adds the services to `routes`.
pub fn routes(routes: Routes, server: &Arc<VolumeServer>) -> Routes {
    routes
        .add_service(ForwardingService::<VolumeTicketsServer<()>>(server.clone(), PhantomData))
        .add_service(ForwardingService::<VolumeFilesServer<()>>(server.clone(), PhantomData))
        .add_service(VolumePinsServer::from_arc(server.clone()))
}

/// Passes on the calls of the service `S`.
#[derive(Clone)]
struct ForwardingService<S>(Arc<VolumeServer>, PhantomData<S>);

impl<S: NamedService> NamedService for ForwardingService<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for ForwardingService<S> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let server = self.0.clone();
        let forward = async move {
            let gate = server.gate.read().await;
            let link = server.get().await;
            let link =
                link.map_err(|error| explain(Code::Unavailable, "opening a volume", &error))?;
            drop(gate);
            link.0.oneshot(request).await
        };
        Box::pin(async { Ok(forward.await.unwrap_or_else(Status::into_http)) })
    }
}

#[tonic::async_trait]
impl VolumePins for VolumeServer {
    type ListVolumePinsStream = BoxStream<'static, Result<PinnedObjects, Status>>;

    async fn list_volume_pins(
        &self,
        _: tonic::Request<Empty>,
    ) -> Result<tonic::Response<Self::ListVolumePinsStream>, Status> {
        let pages = self.pins().await;
        let pages = pages.map_err(|error| explain(Code::Unavailable, "listing pins", &error))?;
        Ok(tonic::Response::new(stream::iter(pages).map(Ok).boxed()))
    }
}
