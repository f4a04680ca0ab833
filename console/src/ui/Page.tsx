import { ChevronRight } from "lucide-react";
import { type ReactNode, useEffect } from "react";
import { Link } from "wouter";
import { Row } from "./Layout";
import styles from "./Page.module.css";

export interface PageProps {
  title: string;
  description?: ReactNode;
  /** What stands beside the title, such as a state. */
  badge?: ReactNode;
  actions?: ReactNode;
  /** The pages above this one. */
  crumbs?: readonly { label: string; href: string }[];
  tabs?: ReactNode;
  /** Makes the page as high as the window, for content that scrolls by itself. */
  fill?: boolean;
  children?: ReactNode;
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · Coppice`;
  }, [title]);
}

export function Page({
  title,
  description,
  badge,
  actions,
  crumbs,
  tabs,
  fill,
  children,
}: PageProps) {
  useTitle(title);
  return (
    <div className={styles.page} data-fill={fill || undefined}>
      <header className={styles.header}>
        <div className={styles.title}>
          {crumbs && crumbs.length > 0 && (
            <nav aria-label="Breadcrumbs" className={styles.crumbs}>
              {crumbs.map(({ label, href }) => (
                <Link key={href} href={href}>
                  <span className="truncate">{label}</span>
                  <ChevronRight size={15} />
                </Link>
              ))}
            </nav>
          )}
          <h1 className="truncate">{title}</h1>
          {badge}
        </div>
        {actions && <Row>{actions}</Row>}
        {description && <div className={styles.description}>{description}</div>}
      </header>
      {tabs}
      <div className={styles.content}>{children}</div>
    </div>
  );
}
