//! The scheduler's permissions to read images.
//!
//! A worker cannot ask for a disk. The scheduler sends the images and their keys for one call of a
//! user, and the worker forgets both when that call ends.

use coppice_proto::{
    Call, Code, Result,
    disks::{GrantRequest, Granted, grants_server::Grants, open_request::Purpose},
};
use coppice_storage::{Image, ImageRef, Store};
use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};

use crate::{
    error::explain,
    tickets::{InUse, TicketTable},
    vm::snapshot::Keys,
};

/// Images that may be read, and that are kept from collection until this is dropped.
pub struct Grant {
    pub tenant: String,
    pub images: Vec<Image>,
    purpose: Purpose,
    _in_use: InUse,
}

pub struct Tickets {
    store: Store,
    unused: TicketTable<Grant>,
}

impl Tickets {
    pub fn new(store: Store) -> Self {
        Self { store, unused: TicketTable::default() }
    }

    /// Uses up the call's ticket.
    pub fn redeem(&self, call: &Call, purpose: Purpose) -> Result<Grant> {
        let grant = self.unused.redeem(&call.ticket);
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
        let (purpose, tenant) = (request.purpose(), request.tenant);
        let tickets = self.unused.issue(|_in_use| Grant { purpose, tenant, images, _in_use });
        Ok(Response::new(tickets.map(|ticket| Ok(Granted { ticket })).boxed()))
    }
}
