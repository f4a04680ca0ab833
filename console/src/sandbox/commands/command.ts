import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useClient, useInvalidate } from "../../api";
import type { Tone } from "../../ui";

const POLL_MS = 2000;
const commandsKey = (sandbox: models.Sandbox) => ["sandbox", sandbox.id, "commands"];

/** A sandbox's commands, newest first. They come from its history, which does not keep it awake. */
export function useCommands(sandbox: models.Sandbox) {
  const client = useClient();
  return useQuery({
    queryKey: [...commandsKey(sandbox), sandbox.generation, sandbox.state],
    queryFn: async ({ signal }) =>
      (await client.commands.list(sandbox.id, { history: true, signal }).all()).reverse(),
    placeholderData: (previous) => previous,
    refetchInterval: sandbox.state === "running" && POLL_MS,
  });
}

export function useRefreshCommands(sandbox: models.Sandbox): () => Promise<void> {
  return useInvalidate(...commandsKey(sandbox));
}

function quote(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** A command as someone would type it: a shell's script as it is, or else its arguments. */
export function commandLine({ argv }: models.Command): string {
  const isScript = /^(\/\S*\/)?(ba)?sh( -l)? -c$/.test(argv.slice(0, -1).join(" "));
  return isScript ? (argv.at(-1) ?? "") : argv.map(quote).join(" ");
}

/** The API lists about this many bytes of arguments, counting an overhead for each, and cuts the rest. */
const LISTED_BYTES = 1020;
const ARGUMENT_OVERHEAD = 24;

export function mayBeCut({ argv }: models.Command): boolean {
  const bytes = new TextEncoder().encode(argv.join("")).length;
  return bytes + argv.length * ARGUMENT_OVERHEAD >= LISTED_BYTES;
}

export function outcome(command: Partial<models.Command>): { text: string; tone: Tone } {
  switch (command.reason) {
    case undefined:
    case null:
      return { text: "Running", tone: "info" };
    case "exited":
      return { text: `Exit ${command.exit_code}`, tone: command.exit_code ? "danger" : "success" };
    case "signaled":
      return { text: `Signal ${command.signal}`, tone: "warning" };
    case "timeout":
      return { text: "Timed out", tone: "danger" };
    case "oom":
      return { text: "Out of memory", tone: "danger" };
    case "lost":
      return { text: "Lost", tone: "neutral" };
    default:
      return { text: "Ended", tone: "neutral" };
  }
}
