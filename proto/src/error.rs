//! The one error that travels from wherever it arose to the user, over gRPC and then HTTP.

use tonic::{Code as Grpc, Status, metadata::MetadataValue};

pub type Result<T, E = Error> = std::result::Result<T, E>;

const CODE_KEY: &str = "coppice-code";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// How a worker ends the calls into a VM that it was told to remove. It does not know why, so
    /// a gateway that gets this error asks the scheduler. Released workers send these exact words.
    pub fn evicted() -> Self {
        Code::NotFound.because("the sandbox was deleted or rolled back")
    }
}

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $status:literal, $retryable:literal;)*) => {
        /// The kind of an [`Error`]. Programs match on the names, so they never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn http_status(self) -> u16 {
                match self { $(Self::$variant => $status,)* }
            }

            /// Whether the same request may succeed later.
            pub fn retryable(self) -> bool {
                match self { $(Self::$variant => $retryable,)* }
            }
        }
    };
}

codes! {
    InvalidRequest = "invalid_request", 400, false;
    /// A command's program does not exist, or cannot be run.
    ProgramNotFound = "program_not_found", 400, false;
    /// The path is in a filesystem that only a running VM has, such as `/dev/shm`.
    NotOnDisk = "not_on_disk", 400, false;
    Unauthorized = "unauthorized", 401, false;
    Forbidden = "forbidden", 403, false;
    NotFound = "not_found", 404, false;
    MethodNotAllowed = "method_not_allowed", 405, false;
    RequestTimeout = "request_timeout", 408, true;
    /// The resource's current state does not allow this.
    Conflict = "conflict", 409, false;
    NameTaken = "name_taken", 409, false;
    IdempotencyMismatch = "idempotency_mismatch", 409, false;
    /// The sandbox was rolled back under a request, or an event id is from another generation.
    HistoryChanged = "history_changed", 409, false;
    NoCompatibleWorker = "no_compatible_worker", 409, false;
    SandboxPaused = "sandbox_paused", 409, false;
    SandboxSuspended = "sandbox_suspended", 409, false;
    SandboxFailed = "sandbox_failed", 409, false;
    /// A sandbox was used just as its idle timer ran out.
    NotIdle = "not_idle", 409, true;
    /// The sandbox was restored with an agent that predates this call.
    AgentTooOld = "agent_too_old", 409, false;
    /// The moment that an undo would go back to was not saved.
    StepUnsaved = "step_unsaved", 409, false;
    TooLarge = "too_large", 413, false;
    RangeNotSatisfiable = "range_not_satisfiable", 416, false;
    /// A stored filesystem is corrupt, or takes more memory or time to read than is allowed.
    DiskUnreadable = "disk_unreadable", 422, false;
    /// Too many commands or streams at once.
    LimitExceeded = "limit_exceeded", 429, true;
    /// The tenant has reached a quota.
    QuotaExceeded = "quota_exceeded", 429, true;
    /// The tenant sends requests faster than it may.
    RateLimited = "rate_limited", 429, true;
    Internal = "internal", 500, false;
    StartFailed = "start_failed", 500, true;
    BuildFailed = "build_failed", 500, true;
    SnapshotFailed = "snapshot_failed", 500, true;
    /// The guest's agent does not answer, or sends invalid answers.
    AgentUnresponsive = "agent_unresponsive", 502, true;
    /// Nothing in the sandbox takes connections on the port.
    PortClosed = "port_closed", 502, true;
    /// What listens on the port broke off, or speaks no HTTP.
    PortFailed = "port_failed", 502, true;
    NoCapacity = "no_capacity", 503, true;
    WorkerUnreachable = "worker_unreachable", 503, true;
    /// The call was meant for a placement that is not in service. It had no effect.
    StaleEpoch = "stale_epoch", 503, true;
    /// The call reached no scheduler that leads. It had no effect.
    NoLeader = "no_leader", 503, true;
    StoreUnavailable = "store_unavailable", 503, true;
    Unavailable = "unavailable", 503, true;
    DiskFull = "disk_full", 507, false;
}

impl Code {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }

    /// An error of this kind.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error::new(self, message)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let grpc = match error.code.http_status() {
            400 => Grpc::InvalidArgument,
            401 => Grpc::Unauthenticated,
            403 => Grpc::PermissionDenied,
            404 => Grpc::NotFound,
            409 | 422 => Grpc::FailedPrecondition,
            413 | 429 | 507 => Grpc::ResourceExhausted,
            502 | 503 => Grpc::Unavailable,
            _ => Grpc::Internal,
        };
        let mut status = Self::new(grpc, error.message);
        status.metadata_mut().insert(CODE_KEY, MetadataValue::from_static(error.code.name()));
        status
    }
}

/// A status without one of our codes comes from the transport.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let named = status.metadata().get(CODE_KEY).and_then(|name| name.to_str().ok());
        Self::new(named.and_then(Code::from_name).unwrap_or(Code::Unavailable), status.message())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_grpc() {
        for &code in Code::ALL {
            let error = code.because("naïve\nmessage");
            assert_eq!(Error::from(Status::from(error.clone())), error);
        }
    }

    #[test]
    fn a_transport_failure_is_retryable() {
        assert!(Error::from(Status::unknown("connection reset")).code.retryable());
    }
}
