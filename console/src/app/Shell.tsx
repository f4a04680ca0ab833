/** What surrounds every page: the navigation, who is signed in, and the state of the connection. */

import { LogOut, Menu as MenuIcon, Moon, Search, Sun, X } from "lucide-react";
import { type ReactNode, useEffect, useRef, useState } from "react";
import { Link, useLocation } from "wouter";
import { describeAccess, signOut, useOutage, useSession } from "../api";
import { Badge, IconButton, Spinner, setTheme, Time, useShortcut, useTheme } from "../ui";
import { GoToDialog } from "./GoToDialog";
import { Logo } from "./Logo";
import styles from "./Shell.module.css";
import { sectionOf, useSections } from "./sections";

export function Shell({ children }: { children: ReactNode }) {
  const { key } = useSession();
  const main = useRef<HTMLElement>(null);
  useShortcut("/", () => main.current?.querySelector<HTMLElement>("[type=search]")?.focus());

  // A new page starts at its top. If the link to it is gone, the keyboard goes on from there too.
  const [path] = useLocation();
  const lastPath = useRef(path);
  useEffect(() => {
    const previous = lastPath.current;
    lastPath.current = path;
    if (previous === path || previous === "/") return;
    scrollTo(0, 0);
    if (document.activeElement === document.body) main.current?.focus({ preventScroll: true });
  }, [path]);

  return (
    <div className={styles.shell} data-sidebar={!key.sandbox || undefined}>
      <a href="#main" className={styles.skip}>
        Skip to the content
      </a>
      {key.sandbox ? <SingleSandboxBar /> : <Sidebar />}
      <main ref={main} id="main" tabIndex={-1} className={styles.main}>
        <OutageBanner />
        {children}
      </main>
    </div>
  );
}

function Brand() {
  return (
    <Link href="/" className={styles.brand}>
      <Logo size={24} />
      Coppice
    </Link>
  );
}

function Sidebar() {
  const { key } = useSession();
  const [path] = useLocation();
  const sections = useSections();
  const current = sectionOf(path);
  // On a phone the navigation folds away.
  const [unfolded, setUnfolded] = useState(false);
  const [searching, setSearching] = useState(false);
  useShortcut("g", () => setSearching(true));

  return (
    <header className={styles.sidebar} data-unfolded={unfolded || undefined}>
      <div className={styles.top}>
        <Brand />
        <IconButton
          icon={Search}
          label="Go to a sandbox or a page (G)"
          aria-keyshortcuts="g"
          onClick={() => setSearching(true)}
        />
        <IconButton
          className={styles.fold}
          icon={unfolded ? X : MenuIcon}
          label="Menu"
          aria-expanded={unfolded}
          onClick={() => setUnfolded(!unfolded)}
        />
      </div>
      <nav aria-label="Main" className={styles.nav}>
        {[...Map.groupBy(sections, ({ group }) => group)].map(([group, sections]) => (
          <div key={group}>
            {group && <p>{group}</p>}
            {sections.map(({ href, label, icon: Icon }) => (
              <Link
                key={href}
                href={href}
                aria-current={href === current?.href ? "page" : undefined}
                onClick={() => setUnfolded(false)}
              >
                <Icon size={16} />
                {label}
              </Link>
            ))}
          </div>
        ))}
      </nav>
      <div className={styles.account}>
        <div>
          <strong className="truncate">{key.tenant}</strong>
          <span className="truncate" title={key.description || key.id}>
            {describeAccess(key)} key
          </span>
        </div>
        <ThemeButton />
        <IconButton icon={LogOut} label="Sign out" onClick={signOut} />
      </div>
      {searching && <GoToDialog onClose={() => setSearching(false)} />}
    </header>
  );
}

/** A key for one sandbox, such as a share link's, has nowhere else to go. */
function SingleSandboxBar() {
  const { key } = useSession();
  return (
    <header className={styles.bar}>
      <Brand />
      <Badge tone="info">
        {key.share ? "Shared with you" : "One sandbox"}
        {!key.scopes.includes("use") && ", read-only"}
      </Badge>
      {key.expires_at && (
        <span className={styles.expiry}>
          Expires <Time at={key.expires_at} />
        </span>
      )}
      <ThemeButton />
      <IconButton icon={LogOut} label={key.share ? "Leave" : "Sign out"} onClick={signOut} />
    </header>
  );
}

function ThemeButton() {
  const other = useTheme() === "dark" ? "light" : "dark";
  return (
    <IconButton
      icon={other === "dark" ? Moon : Sun}
      label={`Use the ${other} theme`}
      onClick={() => setTheme(other)}
    />
  );
}

function OutageBanner() {
  const outage = useOutage();
  return (
    <div role="status" className={styles.outage}>
      {outage && (
        <p>
          <Spinner />
          <span>
            <strong>Connection lost.</strong> What you see may be out of date. Reconnecting…
          </span>
        </p>
      )}
    </div>
  );
}
