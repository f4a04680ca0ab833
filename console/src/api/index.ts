/** How pages reach the API: the session and its key's permissions, queries, and live changes. */

export * from "./errors";
export * from "./idempotent";
export * from "./permissions";
export * from "./queries";
export * from "./SessionProvider";
export * from "./sandbox";
export * from "./sign-in";
