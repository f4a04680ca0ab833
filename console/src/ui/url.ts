/**
 * State that is kept in the URL's query. These replace wouter's own hooks, which decode the query
 * twice and so would misread a path that holds a `%`.
 */

import { useCallback, useMemo } from "react";
import { navigate, useSearch } from "wouter/use-browser-location";

type Query = Record<string, string | readonly string[] | null | undefined>;
type NavigateOptions = { replace?: boolean };

/** Sets parameters in a path's query. An empty or null value removes its parameter. */
export function withQuery(path: string, query: Query): string {
  const url = new URL(path, location.origin);
  for (const [name, values] of Object.entries(query)) {
    url.searchParams.delete(name);
    for (const value of [values].flat()) if (value) url.searchParams.append(name, value);
  }
  return path.split("?")[0] + url.search;
}

/** Changes the given parameters of the current URL, and keeps the others. */
export function setSearchParams(query: Query, options?: NavigateOptions): void {
  try {
    navigate(withQuery(location.pathname + location.search, query), options);
  } catch (error) {
    // Safari throws when the URL changes as fast as a held key repeats. Others ignore the change.
    if (!(error instanceof DOMException && error.name === "SecurityError")) throw error;
  }
}

export function useSearchParams(): [URLSearchParams, typeof setSearchParams] {
  const search = useSearch();
  return [useMemo(() => new URLSearchParams(search), [search]), setSearchParams];
}

export function useSearchParam(
  name: string,
): [string | null, (value: string | null, options?: NavigateOptions) => void] {
  const [params] = useSearchParams();
  const set = useCallback(
    (value: string | null, options?: NavigateOptions) =>
      setSearchParams({ [name]: value }, options),
    [name],
  );
  return [params.get(name), set];
}
