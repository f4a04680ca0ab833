/** What a view shows in place of its content: loading, empty, failed or not found. */

import {
  CircleAlert,
  CircleCheck,
  Info,
  Lock,
  type LucideIcon,
  SearchX,
  TriangleAlert,
} from "lucide-react";
import { type ReactNode, useEffect, useRef } from "react";
import { errorCode, errorMessage, isUnavailable } from "../api/errors";
import { Button, ButtonLink, Spinner } from "./Button";
import { Row } from "./Layout";
import { Page } from "./Page";
import styles from "./States.module.css";

export function Loading({ label = "Loading…" }: { label?: string }) {
  return (
    <div role="status" className={styles.loading}>
      <Spinner />
      {label}
    </div>
  );
}

export function Empty({
  icon: Icon,
  title,
  action,
  children,
}: {
  icon?: LucideIcon;
  title: string;
  action?: ReactNode;
  children?: ReactNode;
}) {
  return (
    <div className={styles.empty}>
      {Icon && <Icon size={40} />}
      <h2>{title}</h2>
      {children && <div className={styles.text}>{children}</div>}
      {action && <div className={styles.action}>{action}</div>}
    </div>
  );
}

export function ErrorState({ error, retry }: { error: unknown; retry?: () => unknown }) {
  const code = errorCode(error);
  const [icon, title] =
    code === "not_found"
      ? [SearchX, "Not found"]
      : code === "forbidden"
        ? [Lock, "Your key cannot see this"]
        : [CircleAlert, "This could not be loaded"];
  const action = retry && code !== "forbidden" && <Button onClick={() => retry()}>Retry</Button>;
  return (
    <div role="alert">
      <Empty icon={icon} title={title} action={action}>
        {errorMessage(error)}
      </Empty>
    </div>
  );
}

export function NotFound() {
  return (
    <Page title="Not found">
      <Empty
        icon={SearchX}
        title="There is no such page"
        action={<ButtonLink href="/">Go to the start</ButtonLink>}
      >
        The address may be mistyped, or your key may not be allowed to see this page.
      </Empty>
    </Page>
  );
}

const NOTICE_ICONS = {
  info: Info,
  success: CircleCheck,
  warning: TriangleAlert,
  danger: CircleAlert,
};

export function Notice({
  tone = "info",
  title,
  actions,
  children,
}: {
  tone?: keyof typeof NOTICE_ICONS;
  title?: ReactNode;
  actions?: ReactNode;
  children?: ReactNode;
}) {
  const Icon = NOTICE_ICONS[tone];
  return (
    <div role={tone === "danger" ? "alert" : "status"} className={styles.notice} data-tone={tone}>
      <div className={styles.message}>
        <Icon size={16} />
        <div>
          {title && <strong className={styles.title}>{title}</strong>}
          {children}
        </div>
      </div>
      {actions && <Row>{actions}</Row>}
    </div>
  );
}

interface QueryState<T> {
  data: T | undefined;
  error: unknown;
  refetch: () => unknown;
}

/**
 * Shows a query's data, or why there is none. Data that is already here stays through an outage,
 * but not once the server says that it is gone or forbidden.
 */
export function QueryView<T>({
  query,
  empty,
  children,
}: {
  query: QueryState<T>;
  /** What to show in place of an empty array. */
  empty?: ReactNode;
  children: (data: T) => ReactNode;
}) {
  const { data, error } = query;
  const gone = ["not_found", "forbidden"].includes(errorCode(error) ?? "");
  if (error && (data === undefined || gone)) {
    return <ErrorState error={error} retry={query.refetch} />;
  }
  if (data === undefined) return <Loading />;
  return (
    <>
      {isUnavailable(error) && (
        <p role="status" className={styles.outdated}>
          This may be out of date: {errorMessage(error)}
        </p>
      )}
      {empty && Array.isArray(data) && data.length === 0 ? empty : children(data)}
    </>
  );
}

interface PagedQueryState {
  hasNextPage: boolean;
  isFetching: boolean;
  isFetchNextPageError: boolean;
  error: unknown;
  fetchNextPage: () => unknown;
}

/** Stands at the end of a list, and fetches the next page when it comes near the screen. */
export function LoadMore({ query }: { query: PagedQueryState }) {
  const { hasNextPage, isFetching, isFetchNextPageError: failed, fetchNextPage } = query;
  const ref = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (!hasNextPage || isFetching || failed || !ref.current) return;
    const observer = new IntersectionObserver(
      (entries) => entries.some((entry) => entry.isIntersecting) && fetchNextPage(),
      { rootMargin: "400px" },
    );
    observer.observe(ref.current);
    return () => observer.disconnect();
  }, [hasNextPage, isFetching, failed, fetchNextPage]);

  if (!hasNextPage) return null;
  return (
    <div ref={ref} className={styles.more}>
      {failed && <span role="alert">{errorMessage(query.error)}</span>}
      <Button size="sm" busy={isFetching} onClick={() => fetchNextPage()}>
        {failed ? "Retry" : "Load more"}
      </Button>
    </div>
  );
}
