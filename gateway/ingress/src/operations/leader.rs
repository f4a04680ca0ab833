//! Calls to the scheduler that leads, and making one again when the leader dies under it.

use coppice_mesh::{Schedulers, was_unsent};
use coppice_proto::{
    Code, Error, Idempotency, Result,
    cluster::{
        admin_client::AdminClient, catalog_client::CatalogClient, members_client::MembersClient,
        scheduler_client::SchedulerClient,
    },
};
use tonic::{Request, Response, Status};

use super::{Caller, Operations, backoff::Backoff};

/// Room for a full page of sandboxes, each with the largest environment and labels.
const MESSAGE_BYTES: usize = 256 << 20;
/// Few are needed, as each waits out an election by itself.
const ATTEMPTS: u32 = 4;

/// What a second arrival of a call would do.
#[derive(Clone, Copy)]
pub enum Repeat {
    /// Nothing more than the first.
    Safe,
    /// Harm, or a refusal that hides the first's success, unless the caller gave a key.
    IfKeyed,
    /// Harm, so it gets a key of ours if it has none. The scheduler keeps each for a day.
    UnderKey,
}

impl Operations {
    pub(super) fn scheduler(&self) -> SchedulerClient<Schedulers> {
        SchedulerClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub(super) fn admin(&self) -> AdminClient<Schedulers> {
        AdminClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub(super) fn catalog(&self) -> CatalogClient<Schedulers> {
        CatalogClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub(super) fn group(&self) -> MembersClient<Schedulers> {
        MembersClient::new(self.schedulers.clone())
    }
}

impl Repeat {
    /// A name may have passed to something else by the time of a repeat.
    pub fn if_id(is_id: bool) -> Self {
        if is_id { Self::Safe } else { Self::IfKeyed }
    }
}

/// Makes a call on the caller's behalf, and again if it is cut and `repeat` allows that.
pub async fn ask<M: Clone, T, F: Future<Output = Result<Response<T>, Status>>>(
    caller: &Caller,
    repeat: Repeat,
    message: M,
    send: impl Fn(Request<M>) -> F,
) -> Result<T> {
    let mut call = caller.call.clone();
    if let Repeat::UnderKey = repeat {
        call.idempotency.get_or_insert_with(|| Idempotency {
            key: format!("gateway-{:032x}", rand::random::<u128>()),
            digest: "none".into(),
        });
    }
    let safe = matches!(repeat, Repeat::Safe) || call.idempotency.is_some();
    let (mut backoff, mut attempts) = (Backoff::new(), 0);
    loop {
        attempts += 1;
        let error = match answer(send(call.request(message.clone())).await) {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        match error.code {
            Code::Unavailable if safe && attempts < ATTEMPTS => backoff.wait().await,
            // That code promises that nothing was done, which is no longer known.
            Code::NoLeader if attempts > 1 => return Err(Code::Unavailable.because(error.message)),
            _ => return Err(error),
        }
    }
}

/// [`ask`], for a method of one of the leader's services: `call!(self.admin().drain, caller, …)`.
macro_rules! call {
    ($this:ident.$service:ident().$method:ident, $caller:expr, $repeat:expr, $message:expr) => {
        $crate::operations::leader::ask($caller, $repeat, $message, |request| async move {
            $this.$service().$method(request).await
        })
    };
}
pub(super) use call;

/// The scheduler's answer.
pub fn answer<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(scheduler_error)
}

/// A status that was made on this side names addresses, which are not a tenant's to see.
pub fn scheduler_error(status: Status) -> Error {
    if !status.metadata().is_empty() && !was_unsent(&status) {
        return status.into();
    }
    tracing::debug!(%status, "a call to the scheduler broke");
    Code::Unavailable.because("the scheduler cannot be reached; try again")
}
