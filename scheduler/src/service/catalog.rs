//! The `Catalog` service, which the ingress calls for templates and builds.

use coppice_proto::{
    BuildId,
    cluster::{
        Build, BuildFile, BuildFilePart, BuildLog, BuildName, Builds, Empty, ReadBuildRequest,
        StartBuildRequest, TagRequest, TemplateRequest, catalog_server::Catalog,
    },
};
use tonic::{Request, Streaming};

use super::{Reply, Service, lookup_id};

#[tonic::async_trait]
impl Catalog for Service {
    async fn start_build(&self, request: Request<StartBuildRequest>) -> Reply<Build> {
        self.run(request, async |leader, call, it| leader.builds.start_build(&call, it).await).await
    }

    async fn list_builds(&self, request: Request<TemplateRequest>) -> Reply<Builds> {
        self.read(request, async |leader, call, it| {
            Ok(Builds { items: leader.catalog.list_builds(&call, &it.template).await? })
        })
        .await
    }

    async fn read_build(&self, request: Request<ReadBuildRequest>) -> Reply<BuildLog> {
        self.read(request, async |leader, call, it| leader.builds.read_build(&call, &it).await)
            .await
    }

    async fn cancel_build(&self, request: Request<BuildName>) -> Reply<Build> {
        self.run(request, async |leader, call, it| {
            let id: BuildId = lookup_id("build", &it.name)?;
            leader.builds.cancel_build(&call, &id).await
        })
        .await
    }

    async fn set_tag(&self, request: Request<TagRequest>) -> Reply<Build> {
        self.run(request, async |leader, call, it| leader.catalog.set_tag(&call, &it).await).await
    }

    async fn delete_tag(&self, request: Request<TagRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.catalog.delete_tag(&call, &it).await.map(|()| Empty {})
        })
        .await
    }

    async fn delete_template(&self, request: Request<TemplateRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.catalog.delete_template(&call, &it.template).await.map(|()| Empty {})
        })
        .await
    }

    async fn get_build_file(&self, request: Request<BuildName>) -> Reply<BuildFile> {
        self.read(request, async |leader, call, it| {
            leader.build_files.build_file(&call, &it.name).await
        })
        .await
    }

    /// Runs as a read, so that it ends with its caller and does not delay a change of leader.
    async fn put_build_file(&self, request: Request<Streaming<BuildFilePart>>) -> Reply<BuildFile> {
        self.read(request, async |leader, call, it| {
            leader.build_files.put_build_file(&call, it).await
        })
        .await
    }

    async fn clear_build_cache(&self, request: Request<Empty>) -> Reply<Empty> {
        self.run(request, async |leader, call, _| {
            leader.build_files.clear_build_cache(&call).await.map(|()| Empty {})
        })
        .await
    }
}
