import type { Page } from "@coppice/sdk";
import {
  type InfiniteData,
  keepPreviousData,
  type QueryClient,
  type QueryKey,
  useInfiniteQuery,
  useMutation,
  useQuery,
  useQueryClient,
} from "@tanstack/react-query";
import { toast } from "../ui/Toast";
import { errorMessage } from "./errors";
import { useCan } from "./permissions";
import { useClient } from "./SessionProvider";

function flatten<T>({ pages }: InfiniteData<Page<T>>): T[] {
  return pages.flatMap((page) => page.items);
}

export interface PagesOptions {
  enabled?: boolean;
  refetchInterval?: number | false;
  staleTime?: number;
  gcTime?: number;
  /** Goes on showing the last list while one with another key loads, as when a filter changes. */
  keepPrevious?: boolean;
}

/** A list that is read a page at a time. Its `data` is the items of all pages so far. */
export function usePages<T>(
  queryKey: QueryKey,
  fetchPage: (cursor: string | undefined, signal: AbortSignal) => Promise<Page<T>>,
  { keepPrevious, ...options }: PagesOptions = {},
) {
  return useInfiniteQuery({
    queryKey,
    initialPageParam: undefined as string | undefined,
    async queryFn({ pageParam, signal }) {
      let page = await fetchPage(pageParam, signal);
      // The server bounds the work for a page, so an empty one does not mean that nothing matches.
      while (page.items.length === 0 && page.next_cursor) {
        page = await fetchPage(page.next_cursor, signal);
      }
      return page;
    },
    getNextPageParam: (page) => page.next_cursor,
    select: flatten<T>,
    placeholderData: keepPrevious ? keepPreviousData : undefined,
    ...options,
  });
}

export interface ActionOptions<Result, Input> {
  /** The message to show once it has succeeded. */
  success?: string | ((result: Result) => string);
  /** The queries that it outdates. They are read again even if it fails, since it may have acted. */
  invalidate?: readonly QueryKey[];
  onSuccess?: (result: Result, input: Input) => unknown;
}

/** A change that a button starts. It shows its error as a toast. */
export function useAction<Result, Input = void>(
  run: (input: Input) => Promise<Result>,
  { success, invalidate = [], onSuccess }: ActionOptions<Result, Input> = {},
) {
  const queries = useQueryClient();
  return useMutation({
    mutationFn: (input: Input) => run(input),
    onSuccess(result, input) {
      if (success) toast(typeof success === "string" ? success : success(result));
      return onSuccess?.(result, input);
    },
    onError: (error) => toast(errorMessage(error), "danger"),
    onSettled: () =>
      Promise.all(invalidate.map((queryKey) => queries.invalidateQueries({ queryKey }))),
  });
}

/** Returns a function that reads a resource's queries again, and resolves when they are in. */
export function useInvalidate(...queryKey: QueryKey): () => Promise<void> {
  const queries = useQueryClient();
  return () => queries.invalidateQueries({ queryKey });
}

/**
 * Reads queries again, by a request that begins after this call. A request that is under way is
 * left to finish first, so that a steady stream of changes cannot keep a view from ever loading.
 */
export async function refresh(queries: QueryClient, queryKey: QueryKey, exact = false) {
  const filter = { queryKey, exact };
  const keepRequest = { cancelRefetch: false };
  await queries.refetchQueries({ ...filter, fetchStatus: "fetching" }, keepRequest);
  await queries.invalidateQueries(filter, keepRequest);
}

/** The key's tenant, with its quota and defaults. A key that is limited cannot read it. */
export function useTenant() {
  const client = useClient();
  return useQuery({
    queryKey: ["tenant"],
    queryFn: ({ signal }) => client.tenant.get({ signal }),
    enabled: useCan()("read", "tenant"),
  });
}
