import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { errorCode, useClient } from "../../api";

/** The kernel lists the listening sockets first, so the start of each table is enough. */
const MAX_TABLE_BYTES = 64 << 10;
const MAX_PORTS = 100;
/** A row's local port in hexadecimal, its remote address, and the state `LISTEN`. */
const LISTENING_ROW = /^ *\d+: \w+:([0-9A-F]{4}) \w+:\w+ 0A /gm;

/** The TCP ports that a running sandbox listens on. Reading `/proc` for them makes no step. */
export function useListeningPorts(sandbox: models.Sandbox) {
  const client = useClient();
  return useQuery({
    queryKey: ["sandbox", sandbox.id, "ports", sandbox.generation],
    async queryFn({ signal }) {
      const read = async (path: string) => {
        try {
          return await (
            await client.files.read(sandbox.id, path, { length: MAX_TABLE_BYTES, signal })
          ).text();
        } catch (error) {
          if (errorCode(error) === "not_found") return "";
          throw error;
        }
      };
      const tables = await Promise.all(["/proc/net/tcp", "/proc/net/tcp6"].map(read));
      const rows = tables.join("\n").matchAll(LISTENING_ROW);
      return [...new Set(Array.from(rows, ([, port = ""]) => Number.parseInt(port, 16)))].slice(
        0,
        MAX_PORTS,
      );
    },
  });
}
