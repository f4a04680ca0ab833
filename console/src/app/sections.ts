/** The console's sections, and what a key needs to be offered each. */

import {
  Archive,
  Box,
  Camera,
  ChartColumn,
  Database,
  Gauge,
  KeyRound,
  Layers,
  LayoutTemplate,
  LockKeyhole,
  type LucideIcon,
  Server,
  Users,
  Webhook,
} from "lucide-react";
import { type Requirement, useCan } from "../api";

export interface Section {
  group: "" | "Tenant" | "Cluster";
  href: string;
  label: string;
  icon: LucideIcon;
  needs: Requirement;
}

const section = (
  group: Section["group"],
  href: string,
  label: string,
  icon: LucideIcon,
  ...needs: Requirement
): Section => ({ group, href, label, icon, needs });

const SECTIONS = [
  section("", "/sandboxes", "Sandboxes", Box, "read"),
  section("", "/snapshots", "Snapshots", Camera, "read"),
  section("", "/templates", "Templates", LayoutTemplate, "read"),
  section("", "/volumes", "Volumes", Database, "read"),
  section("Tenant", "/secrets", "Secrets", LockKeyhole, "read", "tenant"),
  section("Tenant", "/keys", "Keys", KeyRound, "read"),
  section("Tenant", "/webhooks", "Webhooks", Webhook, "manage", "tenant"),
  section("Tenant", "/usage", "Usage", ChartColumn, "read", "tenant"),
  section("Cluster", "/cluster", "Overview", Gauge, "admin"),
  section("Cluster", "/cluster/workers", "Workers", Server, "admin"),
  section("Cluster", "/cluster/pools", "Pools", Layers, "admin"),
  section("Cluster", "/cluster/tenants", "Tenants", Users, "admin"),
  section("Cluster", "/cluster/backups", "Backups", Archive, "admin"),
];

/** The sections that the key may see. */
export function useSections(): Section[] {
  const can = useCan();
  return SECTIONS.filter(({ needs }) => can(...needs));
}

/** The section that a path belongs to. */
export function sectionOf(path: string): Section | undefined {
  const within = path.replace(/^\/builds\b/, "/templates");
  return SECTIONS.findLast(({ href }) => `${within}/`.startsWith(`${href}/`));
}
