import type { Client } from "@coppice/sdk";
import { MutationCache, QueryCache, QueryClient, QueryClientProvider } from "@tanstack/react-query";
import { createContext, type ReactNode, use, useEffect, useEffectEvent, useState } from "react";
import { useStore } from "../ui/store";
import { ChangeFeed, type ChangeListener } from "./change-feed";
import { errorCode, isTransient } from "./errors";
import { endSession, type Session } from "./sign-in";

const SessionContext = createContext<(Session & { feed: ChangeFeed }) | undefined>(undefined);

/** A view that could not be read for a passing reason tries again this often. */
const RETRY_MS = 5000;

function newQueryClient(onUnauthorized: () => void): QueryClient {
  const onError = (error: unknown) => errorCode(error) === "unauthorized" && onUnauthorized();
  // The SDK does the retrying. A gateway on this machine answers even when the browser is offline.
  const options = { retry: false, networkMode: "always" } as const;
  return new QueryClient({
    queryCache: new QueryCache({ onError }),
    mutationCache: new MutationCache({ onError }),
    defaultOptions: {
      mutations: options,
      queries: { ...options, refetchInterval: ({ state }) => isTransient(state.error) && RETRY_MS },
    },
  });
}

/** Each session has a cache of its own, so nothing that one key read is shown to the next. */
export function SessionProvider({ session, children }: { session: Session; children: ReactNode }) {
  const [context] = useState(() => ({ ...session, feed: new ChangeFeed(session.client) }));
  const [queries] = useState(() => newQueryClient(endSession));

  useEffect(() => context.feed.start(), [context]);
  useEffect(
    () =>
      context.feed.subscribe({
        onRecovery: () => queries.invalidateQueries(),
        onUnauthorized: endSession,
      }),
    [context, queries],
  );

  return (
    <SessionContext value={context}>
      <QueryClientProvider client={queries}>{children}</QueryClientProvider>
    </SessionContext>
  );
}

export function useSession() {
  const session = use(SessionContext);
  if (!session) throw new Error("useSession needs a SessionProvider");
  return session;
}

export function useClient(): Client {
  return useSession().client;
}

/** Whether the connection to the gateway is lost. */
export function useOutage(): boolean {
  return useStore(useSession().feed.outage);
}

/** Hears of every change to a sandbox that the key reaches. `onOpen` says that some were missed. */
export function useSandboxEvents(
  onChange: NonNullable<ChangeListener["onChange"]>,
  onOpen?: ChangeListener["onOpen"],
): void {
  const { feed } = useSession();
  const change = useEffectEvent(onChange);
  const open = useEffectEvent(() => onOpen?.());
  useEffect(() => feed.subscribe({ onChange: change, onOpen: open }), [feed]);
}
