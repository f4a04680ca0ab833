//! The scheduler's permissions to read images.
//!
//! A worker cannot ask for a disk. The scheduler sends the images and their keys for one call of a
//! user, and the worker forgets both when that call ends. The scheduler's own call stays open until
//! then, which is how it knows how long to keep the images from collection.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    disks::{GrantRequest, Granted, grants_server::Grants, open_request::Purpose},
};
use coppice_storage::{Image, ImageRef, Store};
use futures::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};
use tonic::{Request, Response, Status};

use crate::{error::explain, vm::snapshot::Keys};

/// How long a ticket waits for its call.
const TICKET_LIFE: Duration = Duration::from_secs(10);

/// Images that may be read, and that are kept from collection until this is dropped.
pub struct Grant {
    pub tenant: String,
    pub images: Vec<Image>,
    purpose: Purpose,
    _in_use: oneshot::Receiver<()>,
}

type Unused = Arc<Mutex<HashMap<String, Grant>>>;

pub struct Tickets {
    store: Store,
    unused: Unused,
}

impl Tickets {
    pub fn new(store: Store) -> Self {
        Self { store, unused: Unused::default() }
    }

    /// Uses up the call's ticket.
    pub fn redeem(&self, call: &Call, purpose: Purpose) -> Result<Grant> {
        let grant = self.unused.lock().remove(&call.ticket);
        let grant = grant.filter(|it| it.tenant == call.tenant && it.purpose == purpose);
        grant.ok_or_else(|| {
            Code::StaleEpoch.because("the worker's permission to read the disk has expired")
        })
    }

    fn open_images(&self, request: &GrantRequest) -> anyhow::Result<Vec<Image>> {
        let keyring = Keys::decode(&request.keys)?.ring();
        let images = request.images.iter().map(|image| ImageRef::from_bytes(image));
        let images = images.collect::<Result<Vec<_>, _>>()?;
        anyhow::ensure!(matches!(images.len(), 1 | 2), "a grant is for one image or two");
        // Only images of one length can be compared, and a filesystem ignores what lies past it.
        let len = images.iter().map(ImageRef::len).max().unwrap_or(0);
        Ok(images.iter().map(|it| self.store.image(it.grown(len), keyring.clone())).collect())
    }
}

#[tonic::async_trait]
impl Grants for Tickets {
    type GrantStream = BoxStream<'static, Result<Granted, Status>>;

    async fn grant(
        &self,
        request: Request<GrantRequest>,
    ) -> Result<Response<Self::GrantStream>, Status> {
        let request = request.into_inner();
        let images = self.open_images(&request);
        let images = images.map_err(|error| explain(Code::Internal, "opening a disk", &error))?;
        let (mut released, _in_use) = oneshot::channel();
        let grant = Grant { purpose: request.purpose(), tenant: request.tenant, images, _in_use };
        let ticket = format!("{:032x}", rand::random::<u128>());
        self.unused.lock().insert(ticket.clone(), grant);

        let expiry = Expiry { unused: self.unused.clone(), ticket: ticket.clone() };
        let end = stream::once(async move {
            _ = timeout(TICKET_LIFE, released.closed()).await;
            drop(expiry);
            released.closed().await;
        });
        let granted = stream::iter([Ok(Granted { ticket })]);
        Ok(Response::new(granted.chain(end.flat_map(|()| stream::empty())).boxed()))
    }
}

/// Voids a ticket that is still unused when this is dropped.
struct Expiry {
    unused: Unused,
    ticket: String,
}

impl Drop for Expiry {
    fn drop(&mut self) {
        self.unused.lock().remove(&self.ticket);
    }
}
