//! Calls to the leader, which are retried if it fails while one is in flight.

use coppice_mesh::{Schedulers, was_unsent};
use coppice_proto::{
    Call, Code, Error, Idempotency, Result,
    cluster::{
        admin_client::AdminClient, catalog_client::CatalogClient, event_log_client::EventLogClient,
        members_client::MembersClient, metering_client::MeteringClient,
        scheduler_client::SchedulerClient, tenant_settings_client::TenantSettingsClient,
        volumes_client::VolumesClient, webhooks_client::WebhooksClient,
    },
    disks::disks_client::DisksClient,
};
use tonic::{Request, Response, Status};

use super::{backoff::Backoff, caller::Caller};

/// Room for a full page of sandboxes, each with the largest environment and labels.
const MESSAGE_BYTES: usize = 256 << 20;
/// Few attempts are needed, because each one already waits for an election to finish.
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

    pub fn tenant_settings(&self) -> TenantSettingsClient<Schedulers> {
        TenantSettingsClient::new(self.schedulers.clone())
    }

    pub fn volumes(&self) -> VolumesClient<Schedulers> {
        VolumesClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn disks(&self) -> DisksClient<Schedulers> {
        DisksClient::new(self.schedulers.clone())
    }

    pub fn event_log(&self) -> EventLogClient<Schedulers> {
        EventLogClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn webhooks(&self) -> WebhooksClient<Schedulers> {
        WebhooksClient::new(self.schedulers.clone())
    }

    pub fn metering(&self) -> MeteringClient<Schedulers> {
        MeteringClient::new(self.schedulers.clone()).max_decoding_message_size(MESSAGE_BYTES)
    }

    pub fn members(&self) -> MembersClient<Schedulers> {
        MembersClient::new(self.schedulers.clone())
    }
}

/// Whether a call is retried when it may already have taken effect.
#[derive(Clone, Copy)]
pub enum RetryPolicy {
    /// The call is idempotent.
    Always,
    /// A retry could do harm, or fail although the first attempt succeeded. It is made only if the
    /// caller gave an idempotency key.
    IfKeyed,
    /// A retry could do harm, so the call gets an idempotency key if it has none. The scheduler
    /// keeps each key for a day.
    WithGeneratedKey,
}

impl RetryPolicy {
    /// Only a call by id is safe to retry. By then a name may belong to something else.
    pub fn if_id(is_id: bool) -> Self {
        if is_id { Self::Always } else { Self::IfKeyed }
    }
}

/// Makes a call on the caller's behalf, and retries it after a broken connection if `retry` allows.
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

/// Unwraps the scheduler's reply.
pub fn scheduler_reply<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(scheduler_error)
}

pub fn leader_too_old() -> Error {
    Code::Unavailable.because("the leading scheduler is too old for this call; finish its upgrade")
}

/// Hides the text of a transport error, which names addresses that a tenant must not see.
pub fn scheduler_error(status: Status) -> Error {
    if status.code() == tonic::Code::Unimplemented {
        return leader_too_old();
    }
    if !status.metadata().is_empty() && !was_unsent(&status) {
        return status.into();
    }
    tracing::debug!(%status, "a call to the scheduler broke");
    Code::Unavailable.because("the scheduler cannot be reached; try again")
}
