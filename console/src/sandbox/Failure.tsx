import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { FolderOpen, History, Power } from "lucide-react";
import { type ReactNode, useState } from "react";
import { useCan, useClient, useInvalidate } from "../api";
import { escapeControls } from "../diff/escape";
import { capitalize, formatTime } from "../format";
import { VolumesNotice } from "../snapshots/VolumesNotice";
import { Button, ButtonLink, Card, Notice, Time, useConfirm } from "../ui";
import styles from "./Failure.module.css";
import { RestartDialog } from "./RestartDialog";

const HOST_FAULT = "The fault was its host's, and nothing in the sandbox caused it.";

/** What each of a failure's codes means to the sandbox's user. */
const EXPLANATIONS = new Map([
  [
    "out_of_memory",
    "Its host ran out of memory, and killed its VM. If that happens again, tell your operator.",
  ],
  [
    "guest_panicked",
    "Linux crashed inside the sandbox, and its console usually says why. If it ran out of memory, restart it with more.",
  ],
  ["guest_shut_down", "A program in the sandbox shut it down or rebooted it, which ends its VM."],
  ["vmm_died", "The process that ran its VM ended. If that happens again, tell your operator."],
  ["pager_died", HOST_FAULT],
  [
    "vm_lost",
    `Its VM was gone when its worker came back, as it is after a power cut. ${HOST_FAULT}`,
  ],
  ["worker_lost", HOST_FAULT],
  ["failover", "Its worker stopped answering, so its VM was stopped."],
  ["restored", "The cluster was restored from a backup."],
]);

/** A reason's first line is its summary. Any others are the end of the guest's console. */
export function summarize(reason: models.Reason | null | undefined): string {
  const [first = ""] = (reason?.message ?? "").split("\n", 1);
  const summary = first.replace(/\.( Its console (ends:|is empty))?$/, "");
  return summary && `${capitalize(escapeControls(summary))}.`;
}

/** Why a sandbox failed, and the ways to get it back. */
export function Failure({ sandbox }: { sandbox: models.Sandbox }) {
  const can = useCan();
  const [restarting, setRestarting] = useState(false);
  const { code = "", message = "" } = sandbox.reason ?? {};
  const consoleLines = message.split("\n").slice(1).join("\n").trim();

  return (
    <>
      <Notice tone="danger" title="This sandbox has failed">
        {summarize(sandbox.reason)} {EXPLANATIONS.get(code)}
        {consoleLines && (
          <details className={styles.console}>
            <summary>The guest's console</summary>
            <pre>{consoleLines}</pre>
          </details>
        )}
      </Notice>
      <Card title="What you can do" flush>
        {can("manage") && (
          <Remedy
            action={
              <Button variant="primary" icon={Power} onClick={() => setRestarting(true)}>
                Restart from disk
              </Button>
            }
          >
            <strong>Keep its files.</strong> It boots with what was on its disk, and without its
            processes.
          </Remedy>
        )}
        {can("manage") && sandbox.parent_snapshot && (
          <RollBack sandbox={sandbox} to={sandbox.parent_snapshot} />
        )}
        <Remedy
          action={
            <ButtonLink icon={FolderOpen} href={`/sandboxes/${sandbox.id}/files`}>
              Browse its files
            </ButtonLink>
          }
        >
          <strong>Look first.</strong> Its disk and its commands' output can be read as they are.
        </Remedy>
      </Card>
      {restarting && <RestartDialog sandbox={sandbox} onClose={() => setRestarting(false)} />}
    </>
  );
}

function Remedy({ action, children }: { action: ReactNode; children: ReactNode }) {
  return (
    <div className={styles.remedy}>
      <p>{children}</p>
      {action}
    </div>
  );
}

function RollBack({ sandbox, to }: { sandbox: models.Sandbox; to: string }) {
  const client = useClient();
  const reread = useInvalidate("sandbox", sandbox.id);
  const confirm = useConfirm();
  const { data: snapshot } = useQuery({
    queryKey: ["sandbox", sandbox.id, "snapshot", to],
    queryFn: ({ signal }) => client.snapshots.get(to, { signal }),
  });
  if (!snapshot) return null;

  const ask = () =>
    confirm({
      title: "Roll back to the last snapshot?",
      body: (
        <>
          <p>
            All that changed on its disk after {formatTime(snapshot.created_at)} is lost for good.
            Download any newer files first.
          </p>
          <VolumesNotice sandbox={sandbox} />
        </>
      ),
      submit: "Roll back",
      async run() {
        await client.sandboxes.rollback(sandbox.id, { snapshot: snapshot.id });
        void reread();
      },
    });
  return (
    <Remedy
      action={
        <Button icon={History} onClick={ask}>
          Roll back
        </Button>
      }
    >
      <strong>{snapshot.class ? "Get its processes back." : "Go back."}</strong> It returns to its
      last snapshot, which was taken <Time at={snapshot.created_at} />. Later changes are lost.
    </Remedy>
  );
}
