import { ApiError, TransportError } from "@coppice/sdk";

/** The API's code for an error, such as `not_found`, if it came from the API. */
export function errorCode(error: unknown): string | undefined {
  return error instanceof ApiError ? error.code : undefined;
}

/** A server's message may begin with a field's name, so it is shown exactly as it came. */
export function errorMessage(error: unknown): string {
  if (error instanceof TransportError) return "The gateway cannot be reached.";
  return error instanceof Error ? error.message : String(error);
}

/** Whether the gateway answered, but the cluster cannot for now, as during an election. */
export function isUnavailable(error: unknown): boolean {
  return error instanceof ApiError && error.status === 503 && error.code !== "";
}

/** Whether the same request may well succeed in a moment. */
export function isTransient(error: unknown): boolean {
  return error instanceof TransportError || (error instanceof ApiError && error.retryable);
}
