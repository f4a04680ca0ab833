//! The pager's end of the control socket: it translates and delegates.

use std::sync::Arc;

use coppice_storage::{Credentials, DataKey};
use tonic::{Request, Response, Status};

use crate::{
    Result, Sealed,
    attachments::Attachments,
    wire::{self, Empty, Name, control_server::Control},
};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<Attachments>);

#[tonic::async_trait]
impl Control for Service {
    async fn attach(&self, request: Request<wire::AttachRequest>) -> Reply<wire::Attached> {
        let (attachments, attach) = (self.0.clone(), request.into_inner().try_into()?);
        run_to_completion(async move { attachments.attach(attach).await.map(Into::into) }).await
    }

    async fn seal(&self, request: Request<Name>) -> Reply<wire::Sealed> {
        let Sealed(layer) = self.0.seal(&request.get_ref().name).await?;
        Ok(Response::new(wire::Sealed { layer }))
    }

    async fn rebase(&self, request: Request<wire::RebaseRequest>) -> Reply<Empty> {
        let wire::RebaseRequest { name, disk, through } = request.into_inner();
        let (attachments, disk) = (self.0.clone(), wire::image(&disk)?);
        let through = through.map(|sealed| Sealed(sealed.layer));
        run_to_completion(async move {
            attachments.rebase(&name, disk, through).await.map(|()| Empty {})
        })
        .await
    }

    async fn merge(&self, request: Request<Name>) -> Reply<Empty> {
        let (attachments, name) = (self.0.clone(), request.into_inner().name);
        run_to_completion(async move { attachments.merge(&name).await.map(|()| Empty {}) }).await
    }

    async fn add_keys(&self, request: Request<wire::AddKeysRequest>) -> Reply<Empty> {
        let wire::AddKeysRequest { name, keys } = request.into_inner();
        self.0.add_keys(&name, keys.into_iter().map(TryInto::try_into).collect::<Result<_>>()?)?;
        Ok(Response::new(Empty {}))
    }

    async fn set_credentials(&self, request: Request<wire::Credentials>) -> Reply<Empty> {
        let wire::Credentials { access_key_id, secret_access_key, session_token } =
            request.into_inner();
        let keys = Credentials::Keys { access_key_id, secret_access_key, session_token };
        self.0.set_credentials(keys.variables())?;
        Ok(Response::new(Empty {}))
    }

    async fn set_credential_source(
        &self,
        request: Request<wire::CredentialSource>,
    ) -> Reply<Empty> {
        self.0.set_credentials(request.into_inner().variables)?;
        Ok(Response::new(Empty {}))
    }

    async fn detach(&self, request: Request<Name>) -> Reply<Empty> {
        let (attachments, name) = (self.0.clone(), request.into_inner().name);
        run_to_completion(async move { attachments.detach(&name).await.map(|()| Empty {}) }).await
    }

    async fn copy(&self, request: Request<wire::CopyRequest>) -> Reply<Empty> {
        let wire::CopyRequest { image, keys, ranges, file } = request.into_inner();
        let keys = keys.into_iter().map(DataKey::try_from).collect::<Result<_>>()?;
        let (ranges, file) = (wire::decode_ranges(&ranges), wire::path(file));
        self.0.copy(wire::image(&image)?, keys, &ranges, &file).await?;
        Ok(Response::new(Empty {}))
    }

    async fn prefetch(&self, request: Request<wire::PrefetchRequest>) -> Reply<Empty> {
        let wire::PrefetchRequest { name, memory, disk } = request.into_inner();
        self.0.prefetch(&name, &wire::decode_ranges(&memory), wire::decode_ranges(&disk))?;
        Ok(Response::new(Empty {}))
    }

    async fn first_reads(&self, request: Request<Name>) -> Reply<wire::Ranges> {
        let ranges = wire::encode_ranges(&self.0.first_reads(&request.get_ref().name)?);
        Ok(Response::new(wire::Ranges { ranges }))
    }

    async fn list(&self, _: Request<Empty>) -> Reply<wire::Names> {
        Ok(Response::new(wire::Names { names: self.0.names() }))
    }

    async fn get_stall(&self, request: Request<Name>) -> Reply<wire::Stall> {
        Ok(Response::new(wire::Stall { cause: self.0.stall(&request.get_ref().name)? }))
    }

    async fn measure(&self, _: Request<Empty>) -> Reply<wire::MetricsReply> {
        let waits = |name: &String| matches!(self.0.stall(name), Ok(Some(_)));
        let stalled = self.0.names().iter().map(|name| u32::from(waits(name))).sum();
        Ok(Response::new(wire::MetricsReply {
            stalled,
            open_metrics: coppice_telemetry::encode_metrics(),
        }))
    }

    async fn retire(&self, _: Request<Empty>) -> Reply<Empty> {
        self.0.retire();
        Ok(Response::new(Empty {}))
    }
}

/// Runs a change to completion, even if the worker that asked for it dies.
async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T>> + Send + 'static,
) -> Reply<T> {
    let result = tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(result?))
}
