/**
 * A terminal is an ordinary command that runs this script. It belongs to the sandbox and not to the
 * page, so it survives a reload, and anyone who opens the sandbox finds it in the list of commands.
 */

import type { Client, models } from "@coppice/sdk";

/** `coppice shell` and the SDKs run the same script, so their terminals are found too. */
const LOGIN_SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l";

export function isTerminal(command: models.Command): boolean {
  return command.argv.at(-1) === LOGIN_SHELL;
}

export function startTerminal(client: Client, sandbox: models.Sandbox): Promise<models.Command> {
  return client.commands.start(sandbox.id, {
    command: LOGIN_SHELL,
    pty: { cols: 80, rows: 24 },
    // A shell that someone forgot must not keep the sandbox from suspending.
    keep_awake: false,
    generation: sandbox.generation,
  });
}
