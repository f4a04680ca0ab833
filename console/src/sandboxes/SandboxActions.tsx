import type { models } from "@coppice/sdk";
import { useLocation } from "wouter";
import { Button, IconButton } from "../ui";
import { useSandboxActions } from "./actions";

/** The buttons in the header of a sandbox's page. */
export function SandboxActions({ sandbox }: { sandbox: models.Sandbox }) {
  const [, navigate] = useLocation();
  const [actionsFor, dialog] = useSandboxActions(() => navigate("/sandboxes"));
  return (
    <>
      {actionsFor([sandbox]).map(({ label, icon, danger, busy, onSelect }) =>
        danger ? (
          <IconButton key={label} icon={icon} label={label} onClick={onSelect} />
        ) : (
          <Button key={label} icon={icon} compact busy={busy} onClick={onSelect}>
            {label}
          </Button>
        ),
      )}
      {dialog}
    </>
  );
}
