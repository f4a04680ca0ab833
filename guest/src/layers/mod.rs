//! Puts image layers and copied files on the disk of a template that is being built, and takes
//! files out of one stage for another. The image need hold no program at all for this.
//!
//! A tar is hostile: whatever its names and symlinks say, [`root`] keeps it inside the root. The
//! worker bounds its size and the number of its entries.

mod copy;
mod entry;
mod erase;
mod export;
mod filter;
mod layer;
mod mounts;
mod root;
mod tar;
#[cfg(test)]
mod tests;

use std::{io, path::Path};

use anyhow::Context;
use coppice_proto::{
    Code,
    agent::{
        CopyOutRequest, Data, Done, MountRequest, PathRequest, SettleRequest, UnmountRequest,
        Upload, layers_server::Layers,
    },
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming};

use self::{copy::CopyTarget, filter::Filter, root::Root};
use crate::{failure::quoted, files, init, trust};

pub struct Service;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl Layers for Service {
    type ApplyLayerStream = Replies<Done>;
    type CopyInStream = Replies<Done>;
    type CopyOverStream = Replies<Done>;
    type CopyOutStream = Replies<Data>;

    async fn settle(&self, request: Request<SettleRequest>) -> Result<Response<Done>, Status> {
        let settle = |root: &str| {
            init::unmount_run()?;
            if !root.is_empty() {
                init::write_resolver_files().context("cannot write the resolver's files")?;
                trust::install(Path::new("/"), root).context("cannot trust the egress root")?;
            }
            anyhow::Ok(Response::new(Done {}))
        };
        let settled = settle(&request.get_ref().egress_root);
        Ok(settled.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))?)
    }

    async fn apply_layer(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<Replies<Done>>, Status> {
        let replies = files::upload(request.into_inner(), |target, tar| {
            layer::apply(&Root::disk()?.inside(&target.path)?, tar)
        });
        Ok(Response::new(replies.await?.err_into().boxed()))
    }

    async fn copy_in(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<Replies<Done>>, Status> {
        let replies = files::upload(request.into_inner(), |target, tar| {
            copy::unpack(&Root::disk()?, &CopyTarget::of(target, false), tar)
        });
        Ok(Response::new(replies.await?.err_into().boxed()))
    }

    async fn copy_over(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<Replies<Done>>, Status> {
        let replies = files::upload(request.into_inner(), |target, tar| {
            copy::unpack(&Root::disk()?, &CopyTarget::of(target, true), tar)
        });
        Ok(Response::new(replies.await?.err_into().boxed()))
    }

    async fn copy_out(
        &self,
        request: Request<CopyOutRequest>,
    ) -> Result<Response<Replies<Data>>, Status> {
        let CopyOutRequest { path, user, include, exclude } = request.into_inner();
        let pattern = PathRequest { path, user, ..PathRequest::default() };
        let replies = files::download(pattern, move |pattern, tar| {
            export::pack(&Root::disk()?, pattern, &Filter::new(&include, &exclude), tar)
        });
        Ok(Response::new(replies.await?.err_into().boxed()))
    }

    async fn mount(&self, request: Request<MountRequest>) -> Result<Response<Done>, Status> {
        let request = request.into_inner();
        on_a_thread(move || mounts::mount(&request)).await
    }

    async fn unmount(&self, request: Request<UnmountRequest>) -> Result<Response<Done>, Status> {
        let UnmountRequest { remove_caches } = request.into_inner();
        on_a_thread(move || mounts::unmount(remove_caches)).await
    }
}

async fn on_a_thread(
    work: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> Result<Response<Done>, Status> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|it| Err(it.into()));
    outcome.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))?;
    Ok(Response::new(Done {}))
}

fn invalid_input(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}

fn at(name: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{error}, at entry {}", quoted(name)))
}

/// Turns the absence of a file, or of a directory on the way to it, into `None`.
fn found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}
