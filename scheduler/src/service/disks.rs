//! The `Disks` service, which the ingress calls before it reads a stored image on a worker.

use coppice_proto::disks::{OpenRequest, Opened, disks_server::Disks};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl Disks for Service {
    /// Runs as a read, since a capture is its only effect, and repeating one is harmless.
    async fn open(&self, request: Request<OpenRequest>) -> Reply<Opened> {
        self.read(request, async |leader, call, it| leader.disks.open(&call, &it).await).await
    }
}
