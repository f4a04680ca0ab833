/**
 * Which key this tab uses, and where it is kept.
 *
 * A browser's history keeps a URL even after the page has changed it, so no URL ever holds a key.
 * `coppice console` and share links put a code in the fragment, which is sent to no server with
 * the request, and the page exchanges that code for the key.
 *
 * The user's own key is in `sessionStorage`, and a new tab asks the open ones for it. It is in
 * `localStorage` only if they chose to stay signed in. A share link's key is kept apart, and
 * replaces theirs in that tab only.
 */

import { Client, type models } from "@coppice/sdk";
import { Store, useStore } from "../ui/store";
import { toast } from "../ui/Toast";
import { errorCode } from "./errors";

export interface Session {
  client: Client;
  key: models.Key;
}

export type SignInState =
  | { status: "loading" }
  | { status: "signed-in"; session: Session }
  | { status: "signed-out"; notice?: string }
  /** The share link has expired or been revoked. */
  | { status: "link-ended" }
  /** A sign-in code is for another key than the one that the user is signed in with. */
  | { status: "switching"; from: models.Key; to: models.Key; accept: () => void }
  /** The gateway did not say whether the key or the code is good. */
  | { status: "failed"; error: unknown; retry: () => void };

const OWN_KEY = "coppice.key";
const SHARE_KEY = "coppice.share";
const SHARE_CODE_PREFIX = "shr_";
const KEY_ENDED = "Your key has expired or been revoked.";
const CODE_ENDED = "That sign-in link has expired or been used.";

type TabMessage = { type: "ask" } | { type: "key"; secret: string } | { type: "sign-out" };

const otherTabs = new BroadcastChannel("coppice.sign-in");
const state = new Store<SignInState>({ status: "loading" });

export function useSignInState(): SignInState {
  return useStore(state);
}

function connect(apiKey: string | null): Client {
  // Someone is waiting, so an outage is reported soon. The views recover when it ends.
  return new Client({ url: location.origin, apiKey, retrySeconds: 3 });
}

/** Resolves to undefined if the server refuses the key or the code. */
async function unlessRefused<T>(request: Promise<T>): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    if (errorCode(error) === "unauthorized") return undefined;
    throw error;
  }
}

function ownKey(): string | null {
  return sessionStorage.getItem(OWN_KEY) ?? localStorage.getItem(OWN_KEY);
}

function enter({ secret, ...key }: models.NewKey, where: "browser" | "tab"): void {
  sessionStorage.removeItem(SHARE_KEY);
  if (key.share) {
    sessionStorage.setItem(SHARE_KEY, secret);
  } else {
    sessionStorage.removeItem(OWN_KEY);
    (where === "tab" ? sessionStorage : localStorage).setItem(OWN_KEY, secret);
  }
  state.set({ status: "signed-in", session: { client: connect(secret), key } });
}

function attempt(step: () => Promise<void>): void {
  state.set({ status: "loading" });
  step().catch((error) => state.set({ status: "failed", error, retry: () => attempt(step) }));
}

/** Signs in with the stored key. The notice is shown if there is none. */
async function restore(notice?: string): Promise<void> {
  const secret = sessionStorage.getItem(SHARE_KEY) ?? ownKey();
  if (!secret) return state.set({ status: "signed-out", notice });
  const client = connect(secret);
  const key = await unlessRefused(client.keys.current());
  if (key) state.set({ status: "signed-in", session: { client, key } });
  else endSession();
}

async function redeem(code: string): Promise<void> {
  const key = await unlessRefused(connect(null).keys.signIn({ code }));
  if (!key) {
    if (code.startsWith(SHARE_CODE_PREFIX)) return state.set({ status: "link-ended" });
    await restore(CODE_ENDED);
    // Someone else may have used the code, so a user who has a key already is told too.
    if (state.get().status === "signed-in") toast(CODE_ENDED, "danger");
    return;
  }
  // The code is spent, so a retry must begin here.
  attempt(() => offer(key));
}

/**
 * Anyone with a key can make a sign-in link. Without a question, a stranger's link could replace
 * the user's key, and have them type their secrets into the stranger's tenant.
 */
async function offer(key: models.NewKey): Promise<void> {
  const stored = key.share ? null : ownKey();
  const previous = stored && (await unlessRefused(connect(stored).keys.current()));
  const accept = () => enter(key, "tab");
  if (!previous || previous.id === key.id) accept();
  else state.set({ status: "switching", from: previous, to: key, accept });
}

function takeCode(): string | null {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code !== null) history.replaceState(null, "", location.pathname + location.search);
  return code;
}

function tell(message: TabMessage): void {
  otherTabs.postMessage(message);
}

function onTabMessage({ data }: MessageEvent<TabMessage>): void {
  const secret = sessionStorage.getItem(OWN_KEY);
  if (data.type === "ask" && secret) {
    tell({ type: "key", secret });
  } else if (data.type === "key" && !ownKey()) {
    sessionStorage.setItem(OWN_KEY, data.secret);
    if (state.get().status === "signed-out") attempt(restore);
  } else if (data.type === "sign-out") {
    sessionStorage.removeItem(OWN_KEY);
    if (!sessionStorage.getItem(SHARE_KEY)) state.set({ status: "signed-out" });
  }
}

/** Signs in with the URL's code or the stored key, and follows what other tabs do with that key. */
export function startSession(): void {
  otherTabs.onmessage = onTabMessage;
  if (!ownKey()) tell({ type: "ask" });
  const code = takeCode();
  attempt(code ? () => redeem(code) : restore);
  // A link to the page that is already open does not load it again.
  addEventListener("hashchange", () => {
    const code = takeCode();
    if (code) attempt(() => redeem(code));
  });
  addEventListener("storage", ({ key }) => {
    const usesStoredKey = !sessionStorage.getItem(SHARE_KEY) && !sessionStorage.getItem(OWN_KEY);
    if ((key === OWN_KEY || key === null) && usesStoredKey) attempt(restore);
  });
}

/** Throws if the server does not accept the key. */
export async function signIn(secret: string, where: "browser" | "tab"): Promise<void> {
  enter({ ...(await connect(secret).keys.current()), secret }, where);
}

/** Leaves a share link, and goes back to the user's own key. */
export function resumeSession(): void {
  sessionStorage.removeItem(SHARE_KEY);
  history.replaceState(null, "", import.meta.env.BASE_URL);
  attempt(restore);
}

/** Forgets the key. It is not revoked, since the command line may use the same one. */
export function signOut(): void {
  if (sessionStorage.getItem(SHARE_KEY)) {
    resumeSession();
    return;
  }
  sessionStorage.removeItem(OWN_KEY);
  localStorage.removeItem(OWN_KEY);
  tell({ type: "sign-out" });
  state.set({ status: "signed-out" });
}

/** Tells the user that the server no longer accepts this tab's key. */
export function endSession(): void {
  if (sessionStorage.getItem(SHARE_KEY)) {
    state.set({ status: "link-ended" });
    return;
  }
  (sessionStorage.getItem(OWN_KEY) ? sessionStorage : localStorage).removeItem(OWN_KEY);
  state.set({ status: "signed-out", notice: KEY_ENDED });
}
