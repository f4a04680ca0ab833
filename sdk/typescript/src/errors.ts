/** The root of the SDK's errors. An aborted call throws its signal's reason instead. */
export class CoppiceError extends Error {
  override name = this.constructor.name;
  /** The key of the POST that failed. Pass it as `idempotencyKey` to learn what became of it. */
  declare idempotencyKey?: string;
}

/** The SDK cannot tell which cluster to call, or cannot make this call where it runs. */
export class ConfigError extends CoppiceError {}

/** An answer is not what the API promises. */
export class ProtocolError extends CoppiceError {}

/** The network failed: no answer came, or it broke off. The call may have had its effect. */
export class TransportError extends CoppiceError {}

/** No connection could be made, so the call had no effect. Browsers do not report this case. */
export class ConnectError extends TransportError {}

export interface ApiErrorFields {
  code: string;
  message: string;
  retryable: boolean;
  status?: number | undefined;
  request_id?: string | undefined;
  retry_after?: number | undefined;
}

/** The server refused a call, or failed at it. Each `code` has a subclass. */
export class ApiError extends CoppiceError {
  /** It is empty if the answer came from something in between, such as a load balancer. */
  readonly code: ErrorCode | (string & {});
  /** Whether the same call may succeed later. */
  readonly retryable: boolean;
  /** The HTTP status. An error in the middle of a stream has none. */
  readonly status: number | undefined;
  /** Finds the request in the server's log. */
  readonly request_id: string | undefined;
  /** How many seconds the server asked the caller to wait. */
  readonly retry_after: number | undefined;

  constructor(fields: ApiErrorFields) {
    super(fields.message);
    this.code = fields.code;
    this.retryable = fields.retryable;
    this.status = fields.status;
    this.request_id = fields.request_id;
    this.retry_after = fields.retry_after;
  }
}

/** The network works, but the sandbox's guest has died or does not respond. */
export class GuestError extends ApiError {}

export class InvalidRequestError extends ApiError {}
export class ProgramNotFoundError extends ApiError {}
export class NotOnDiskError extends ApiError {}
export class UnauthorizedError extends ApiError {}
export class ForbiddenError extends ApiError {}
export class NotFoundError extends ApiError {}
export class MethodNotAllowedError extends ApiError {}
export class RequestTimeoutError extends ApiError {}
export class ConflictError extends ApiError {}
export class NameTakenError extends ApiError {}
export class IdempotencyMismatchError extends ApiError {}
export class HistoryChangedError extends ApiError {}
export class NoCompatibleWorkerError extends ApiError {}
export class SandboxPausedError extends ApiError {}
export class SandboxSuspendedError extends ApiError {}
export class SandboxFailedError extends GuestError {}
export class AgentTooOldError extends ApiError {}
export class StepUnsavedError extends ApiError {}
export class TooLargeError extends ApiError {}
export class RangeNotSatisfiableError extends ApiError {}
export class DiskUnreadableError extends ApiError {}
export class QuotaExceededError extends ApiError {}
export class RateLimitedError extends ApiError {}
export class LimitExceededError extends ApiError {}
export class InternalError extends ApiError {}
export class StartFailedError extends ApiError {}
export class BuildFailedError extends ApiError {}
export class SnapshotFailedError extends ApiError {}
export class AgentUnresponsiveError extends GuestError {}
export class PortClosedError extends ApiError {}
export class PortFailedError extends ApiError {}
export class NoLeaderError extends ApiError {}
export class NoCapacityError extends ApiError {}
export class WorkerUnreachableError extends ApiError {}
export class StoreUnavailableError extends ApiError {}
export class UnavailableError extends ApiError {}
export class DiskFullError extends ApiError {}

const CLASSES = {
  invalid_request: InvalidRequestError,
  program_not_found: ProgramNotFoundError,
  not_on_disk: NotOnDiskError,
  unauthorized: UnauthorizedError,
  forbidden: ForbiddenError,
  not_found: NotFoundError,
  method_not_allowed: MethodNotAllowedError,
  request_timeout: RequestTimeoutError,
  conflict: ConflictError,
  name_taken: NameTakenError,
  idempotency_mismatch: IdempotencyMismatchError,
  history_changed: HistoryChangedError,
  no_compatible_worker: NoCompatibleWorkerError,
  sandbox_paused: SandboxPausedError,
  sandbox_suspended: SandboxSuspendedError,
  sandbox_failed: SandboxFailedError,
  agent_too_old: AgentTooOldError,
  step_unsaved: StepUnsavedError,
  too_large: TooLargeError,
  range_not_satisfiable: RangeNotSatisfiableError,
  disk_unreadable: DiskUnreadableError,
  quota_exceeded: QuotaExceededError,
  rate_limited: RateLimitedError,
  limit_exceeded: LimitExceededError,
  internal: InternalError,
  start_failed: StartFailedError,
  build_failed: BuildFailedError,
  snapshot_failed: SnapshotFailedError,
  agent_unresponsive: AgentUnresponsiveError,
  port_closed: PortClosedError,
  port_failed: PortFailedError,
  no_leader: NoLeaderError,
  no_capacity: NoCapacityError,
  worker_unreachable: WorkerUnreachableError,
  store_unavailable: StoreUnavailableError,
  unavailable: UnavailableError,
  disk_full: DiskFullError,
};

export type ErrorCode = keyof typeof CLASSES;

/** Makes the error for a code. One that a later server added gives a plain `ApiError`. */
export function apiError(fields: ApiErrorFields): ApiError {
  const Class = Object.hasOwn(CLASSES, fields.code) ? CLASSES[fields.code as ErrorCode] : ApiError;
  return new Class(fields);
}
