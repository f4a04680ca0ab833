//! Template builds that take no time.

use coppice_proto::{
    Code,
    cluster::{BuildEvent, BuildRequest, build_event::Kind, builder_server::Builder},
};
use futures::stream::{self, Iter};
use tonic::{Request, Response, Status};

use crate::SnapshotStore;

/// A template's disk and memory each hold its name.
pub struct InstantBuilder(pub SnapshotStore);

#[tonic::async_trait]
impl Builder for InstantBuilder {
    type BuildTemplateStream = Iter<std::array::IntoIter<Result<BuildEvent, Status>, 1>>;

    async fn build_template(
        &self,
        request: Request<BuildRequest>,
    ) -> Result<Response<Self::BuildTemplateStream>, Status> {
        let BuildRequest { template, upload, keys, disk, .. } = request.into_inner();
        let name = template.as_bytes();
        let built = self.0.save(&upload, &keys, name, disk.map(|_| name)).await;
        let built = built.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))?;
        Ok(Response::new(stream::iter([Ok(BuildEvent { kind: Some(Kind::Built(built)) })])))
    }
}
