/** What can be done to sandboxes, for one of them or for many at once. */

import type { models } from "@coppice/sdk";
import { GitBranch, type LucideIcon, Moon, Pause, Play, Trash2 } from "lucide-react";
import { type ReactNode, useState } from "react";
import { errorCode, errorMessage, useCan, useSession } from "../api";
import { capitalize, displayName, formatDuration, formatNumber } from "../format";
import { toast, useConfirm } from "../ui";
import { BranchDialog } from "./BranchDialog";
import { forEachSandbox, nameOrCount } from "./bulk";

export interface SandboxAction {
  label: string;
  icon: LucideIcon;
  danger?: boolean;
  busy: boolean;
  /** How many of the sandboxes are in a state that allows it. The others are left alone. */
  count: number;
  onSelect: () => void;
}

const TRANSITIONS = [
  { verb: "resume", done: "Resumed", icon: Play, from: ["paused", "suspended"] },
  { verb: "pause", done: "Paused", icon: Pause, from: ["running"] },
  { verb: "suspend", done: "Suspended", icon: Moon, from: ["running", "paused"] },
] as const;
const BRANCHABLE: readonly string[] = ["running", "paused", "suspended"];
const MAX_NAMES = 8;

function WhatIsLost({ sandboxes }: { sandboxes: readonly models.Sandbox[] }) {
  const one = sandboxes.length === 1;
  const kept = sandboxes.flatMap(({ history_s }) => history_s ?? []);
  const others = sandboxes.length - MAX_NAMES;
  return (
    <>
      {!one && (
        <p>
          <strong>{sandboxes.slice(0, MAX_NAMES).map(displayName).join(", ")}</strong>
          {others > 0 && ` and ${formatNumber(others)} more`}
        </p>
      )}
      <p>
        {one ? "Its" : "Their"} files, memory, running commands and timeline will be lost. This
        cannot be undone. Branches, volumes and the snapshots that you took will stay.
      </p>
      {kept.length > 0 && (
        <p>
          {one ? "It keeps a history" : "Some keep a history"}, so {one ? "its" : "their"} commands,
          steps and last disk can still be read for {formatDuration(Math.min(...kept))}.
        </p>
      )}
    </>
  );
}

/**
 * Returns a function that gives the actions which the key and the sandboxes' states allow, and the
 * dialog of the one that was chosen, which the caller must render.
 */
export function useSandboxActions(
  onDeleted?: () => void,
): [(sandboxes: readonly models.Sandbox[]) => SandboxAction[], ReactNode] {
  const { client, key } = useSession();
  const can = useCan();
  const confirm = useConfirm();
  const [branching, setBranching] = useState<readonly models.Sandbox[]>();
  /** A verb and a sandbox's id for each transition that is under way. */
  const [pending, setPending] = useState<readonly string[]>([]);

  async function change({ verb, done }: (typeof TRANSITIONS)[number], targets: models.Sandbox[]) {
    const started = new Set(targets.map(({ id }) => verb + id));
    setPending((pending) => [...pending, ...started]);
    try {
      await forEachSandbox(targets, verb, ({ id }) => client.sandboxes[verb](id));
      toast(`${done} ${nameOrCount(targets)}`);
    } catch (error) {
      toast(errorMessage(error), "danger");
    }
    setPending((pending) => pending.filter((item) => !started.has(item)));
  }

  function askToDelete(targets: models.Sandbox[]) {
    // Deleting by id never takes a sandbox that the user has not seen, as a filter could.
    const remove = ({ id }: models.Sandbox) =>
      client.sandboxes.delete(id).catch((error) => {
        if (errorCode(error) !== "not_found") throw error;
      });
    confirm({
      title: `Delete ${nameOrCount(targets)}?`,
      body: <WhatIsLost sandboxes={targets} />,
      submit: "Delete",
      async run() {
        await forEachSandbox(targets, "delete", remove);
        toast(`Deleted ${nameOrCount(targets)}`);
        onDeleted?.();
      },
    });
  }

  function actionsFor(sandboxes: readonly models.Sandbox[]): SandboxAction[] {
    if (!can("manage")) return [];
    const underWay = new Set(pending);
    const action = (
      verb: string,
      icon: LucideIcon,
      allows: (state: string) => boolean,
      run: (targets: models.Sandbox[]) => void,
    ): SandboxAction => {
      const targets = sandboxes.filter(({ state }) => allows(state));
      return {
        label: capitalize(verb),
        icon,
        danger: verb === "delete",
        busy: sandboxes.some(({ id }) => underWay.has(verb + id)),
        count: targets.length,
        onSelect: () => run(targets),
      };
    };
    return [
      ...TRANSITIONS.map((transition) =>
        action(
          transition.verb,
          transition.icon,
          (state) => transition.from.some((from) => from === state),
          (targets) => change(transition, targets),
        ),
      ),
      // A key for one sandbox cannot make another.
      action(
        "branch",
        GitBranch,
        (state) => !key.sandbox && BRANCHABLE.includes(state),
        setBranching,
      ),
      action("delete", Trash2, (state) => state !== "deleted", askToDelete),
    ].filter(({ count, busy }) => count > 0 || busy);
  }

  const close = () => setBranching(undefined);
  return [actionsFor, branching && <BranchDialog sandboxes={branching} onClose={close} />];
}
