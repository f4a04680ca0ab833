//! The worker's end of the control socket.

use std::{future::ready, io, path::Path};

use coppice_storage::{Credentials, DataKey, ImageRef, Store};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::{
    Attach, Attached, Error, Result, Sealed,
    wire::{self, Empty, Name, control_client::ControlClient},
};

/// A connection to one pager process.
///
/// It never reconnects: another pager on the same socket would know none of this one's
/// attachments. Once a call [is gone](Error::is_gone), all later ones are.
#[derive(Clone, Debug)]
pub struct Pager(ControlClient<Channel>);

impl Pager {
    /// Fails at once if no pager listens.
    pub async fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                Error::Gone(format!("nothing listens on {}", socket.display()))
            }
            _ => Error::at("connect to the pager on", socket)(error),
        })?;
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            ready(stream.take().ok_or_else(|| io::Error::other("its connection has closed")))
        });
        let channel = Endpoint::from_static("http://pager").connect_with_connector(once).await;
        Ok(Self(ControlClient::new(channel.map_err(|error| Error::Gone(error.to_string()))?)))
    }

    /// Serves a VM's images as files, without waiting on the store. A repeat gets the same paths
    /// and changes nothing.
    pub async fn attach(&self, attach: Attach) -> Result<Attached> {
        Ok(self.0.clone().attach(wire::AttachRequest::from(attach)).await?.into_inner().into())
    }

    /// Freezes what the paused guest has written, for [`changes`](crate::changes) to read.
    pub async fn seal(&self, name: &str) -> Result<Sealed> {
        Ok(Sealed(self.0.clone().seal(Name { name: name.into() }).await?.into_inner().layer))
    }

    /// Puts the disk on a new base, which holds the layers up to `through`, and deletes those.
    ///
    /// Record the new base durably first: the old base is incomplete without those layers.
    pub async fn rebase(&self, name: &str, disk: ImageRef, through: Option<Sealed>) -> Result<()> {
        let through = through.map(|sealed| wire::Sealed { layer: sealed.0 });
        let request = wire::RebaseRequest { name: name.into(), disk: disk.to_bytes(), through };
        self.0.clone().rebase(request).await?;
        Ok(())
    }

    /// Merges all sealed layers into one. Earlier seals must not be used again.
    pub async fn merge(&self, name: &str) -> Result<()> {
        self.0.clone().merge(Name { name: name.into() }).await?;
        Ok(())
    }

    /// Adds to the keys that later bases of the disk are opened with.
    pub async fn add_keys(&self, name: &str, keys: &[DataKey]) -> Result<()> {
        let keys = keys.iter().map(wire::Key::from).collect();
        self.0.clone().add_keys(wire::AddKeysRequest { name: name.into(), keys }).await?;
        Ok(())
    }

    /// Returns the pager the S3 credentials that `store` uses. Its own may have been revoked since
    /// it started.
    pub async fn share_credentials(&self, store: &Store) -> Result<()> {
        match store.credentials() {
            Some(Credentials::Keys { access_key_id, secret_access_key, session_token }) => {
                let keys = wire::Credentials { access_key_id, secret_access_key, session_token };
                self.0.clone().set_credentials(keys).await?;
            }
            Some(renewed) => {
                let source = wire::CredentialSource { variables: renewed.variables() };
                self.0.clone().set_credential_source(source).await?;
            }
            None => {}
        }
        Ok(())
    }

    /// Stops serving a VM and makes its writes durable, leaving the layers' directory. Kill the VMM
    /// first. An unknown name is no error, and the name is detached even if the last flush fails.
    pub async fn detach(&self, name: &str) -> Result<()> {
        self.0.clone().detach(Name { name: name.into() }).await?;
        Ok(())
    }

    /// The names that are attached, in order.
    pub async fn attachments(&self) -> Result<Vec<String>> {
        Ok(self.0.clone().list(Empty {}).await?.into_inner().names)
    }

    /// Why a VM is waiting on its images, if it is: the last failure, or `slow`.
    pub async fn stall(&self, name: &str) -> Result<Option<String>> {
        Ok(self.0.clone().get_stall(Name { name: name.into() }).await?.into_inner().cause)
    }

    /// Returns the pager's metrics.
    pub async fn measure(&self) -> Result<wire::MetricsReply> {
        Ok(self.0.clone().measure(Empty {}).await?.into_inner())
    }

    /// Has the pager exit as soon as nothing is attached.
    pub async fn retire(&self) -> Result<()> {
        self.0.clone().retire(Empty {}).await?;
        Ok(())
    }
}
