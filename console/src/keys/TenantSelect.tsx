import { useQuery } from "@tanstack/react-query";
import { useClient } from "../api";

/** Lets an admin choose among the cluster's tenants. With only one, it is left out. */
export function TenantSelect({
  value,
  onChange,
  all,
}: {
  value: string | null;
  onChange: (name: string) => void;
  /** Adds a choice with this label, whose value is empty. */
  all?: string;
}) {
  const client = useClient();
  const { data: tenants = [] } = useQuery({
    queryKey: ["tenant-choices"],
    queryFn: ({ signal }) => client.cluster.tenants.list({ signal }).all(),
  });
  const names = new Set(tenants.map(({ name }) => name));
  if (value) names.add(value);
  if (names.size < 2) return null;
  return (
    <select
      aria-label="Tenant"
      value={value ?? ""}
      onChange={({ target }) => onChange(target.value)}
    >
      {all && <option value="">{all}</option>}
      {[...names].map((name) => (
        <option key={name}>{name}</option>
      ))}
    </select>
  );
}
