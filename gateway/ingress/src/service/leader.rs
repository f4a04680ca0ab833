//! Calls to the scheduler that leads, and making one again when the leader dies under it.

use coppice_mesh::{Schedulers, was_unsent};
use coppice_proto::{
    Call, Code, Error, Idempotency, Result,
    cluster::{
        admin_client::AdminClient, catalog_client::CatalogClient, members_client::MembersClient,
        scheduler_client::SchedulerClient,
    },
};
use tonic::{Request, Response, Status};

use super::{backoff::Backoff, caller::Caller};

/// Room for a full page of sandboxes, each with the largest environment and labels.
const MESSAGE_BYTES: usize = 256 << 20;
/// Few are needed, as each waits out an election by itself.
const ATTEMPTS: u32 = 4;

/// Clients for the gRPC services of whichever scheduler leads.
#[derive(Clone)]
pub struct Leader {
    pub schedulers: Schedulers,
}

impl Leader {
    pub fn new(schedulers: Schedulers) -> Self {
        Self { schedulers }
    }

    pub fn scheduler(&self) -> SchedulerClient<Schedulers> {
        SchedulerClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn admin(&self) -> AdminClient<Schedulers> {
        AdminClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn catalog(&self) -> CatalogClient<Schedulers> {
        CatalogClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn members(&self) -> MembersClient<Schedulers> {
        MembersClient::new(self.schedulers.clone())
    }
}

/// What a second arrival of a call would do.
#[derive(Clone, Copy)]
pub enum RetryPolicy {
    /// Nothing more than the first.
    Always,
    /// Harm, or a refusal that hides the first's success, unless the caller gave a key.
    IfKeyed,
    /// Harm, so it gets a key of ours if it has none. The scheduler keeps each for a day.
    WithGeneratedKey,
}

impl RetryPolicy {
    /// A name may have passed to something else by the time of a repeat.
    pub fn if_id(is_id: bool) -> Self {
        if is_id { Self::Always } else { Self::IfKeyed }
    }
}

/// Makes a call on the caller's behalf, and again if it is cut and `repeat` allows that.
pub async fn call_with_retry<M: Clone, T, F: Future<Output = Result<Response<T>, Status>>>(
    caller: &Caller,
    retry: RetryPolicy,
    message: M,
    send: impl Fn(Request<M>) -> F,
) -> Result<T> {
    let mut attempts = Attempts::new(caller, retry);
    loop {
        let error = match scheduler_reply(send(attempts.call.request(message.clone())).await) {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        attempts.failed(error).await?;
    }
}

/// The state of one call's retries. It is not generic, so it is compiled once for all methods.
struct Attempts {
    call: Call,
    repeatable: bool,
    failures: u32,
    backoff: Backoff,
}

impl Attempts {
    fn new(caller: &Caller, retry: RetryPolicy) -> Self {
        let mut call = caller.call.clone();
        if let RetryPolicy::WithGeneratedKey = retry {
            call.idempotency.get_or_insert_with(|| Idempotency {
                key: format!("gateway-{:032x}", rand::random::<u128>()),
                digest: "none".into(),
            });
        }
        let repeatable = matches!(retry, RetryPolicy::Always) || call.idempotency.is_some();
        Self { call, repeatable, failures: 0, backoff: Backoff::new() }
    }

    /// Waits until the next attempt is due, or returns the error to give up with.
    async fn failed(&mut self, error: Error) -> Result<()> {
        self.failures += 1;
        match error.code {
            Code::Unavailable if self.repeatable && self.failures < ATTEMPTS => {
                self.backoff.wait().await;
                Ok(())
            }
            // `no_leader` promises that nothing was done, but an earlier attempt may have arrived.
            Code::NoLeader if self.failures > 1 => Err(Code::Unavailable.because(error.message)),
            _ => Err(error),
        }
    }
}

/// Shorthand for [`call_with_retry`]: `call!(self.leader.admin().drain, caller, repeat, message)`.
macro_rules! call {
    ($this:ident.leader.$service:ident().$method:ident, $caller:expr, $retry:expr, $message:expr) => {
        $crate::service::leader::call_with_retry($caller, $retry, $message, |request| async move {
            $this.leader.$service().$method(request).await
        })
    };
}
pub(super) use call;

/// The scheduler's answer.
pub fn scheduler_reply<T>(response: Result<Response<T>, Status>) -> Result<T> {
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
