import { ApiError, type CallOptions, TransportError } from "@coppice/sdk";
import { useState } from "react";

/** These do not say what became of the first attempt. An empty code is a load balancer's. */
const UNDECIDED = ["", "unavailable", "request_timeout", "no_leader", "rate_limited"];

/**
 * Returns a function that sends a POST which makes something. If its answer is lost and the user
 * submits the same request again, the idempotency key is the same too, so nothing is made twice.
 */
export function useIdempotentPost() {
  const [unanswered] = useState(() => new Map<string, string | undefined>());
  return async <T>(request: unknown, post: (options: CallOptions) => Promise<T>): Promise<T> => {
    const digest = JSON.stringify(request);
    const idempotencyKey = unanswered.get(digest);
    unanswered.delete(digest);
    try {
      return await post({ idempotencyKey });
    } catch (error) {
      const isUndecided =
        error instanceof TransportError ||
        (error instanceof ApiError && UNDECIDED.includes(error.code));
      if (isUndecided) unanswered.set(digest, error.idempotencyKey);
      throw error;
    }
  };
}
