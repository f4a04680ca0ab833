import type { models } from "@coppice/sdk";
import { formatMib } from "../format";
import { ShareStat } from "./Share";

/** Tiles for what sandboxes have reserved, out of what a worker or the whole fleet offers. */
export function Reservations({ reserved, capacity }: Pick<models.Worker, "reserved" | "capacity">) {
  return (
    <>
      <ShareStat
        label="Memory reserved"
        used={reserved.memory_mib}
        limit={capacity.memory_mib}
        format={formatMib}
      />
      <ShareStat label="vCPUs reserved" used={reserved.vcpus} limit={vcpuLimit(capacity)} />
      <ShareStat
        label="Disk reserved"
        used={reserved.disk_mib}
        limit={capacity.disk_mib}
        format={formatMib}
      />
    </>
  );
}

/** A worker that offers memory but no number of vCPUs has no limit on them. */
export function vcpuLimit({ vcpus, memory_mib }: models.Resources): number | null {
  return vcpus === 0 && memory_mib > 0 ? null : vcpus;
}
