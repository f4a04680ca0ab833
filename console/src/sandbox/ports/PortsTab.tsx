import type { models } from "@coppice/sdk";
import { AppWindow, RefreshCw } from "lucide-react";
import { useState } from "react";
import { Link, Redirect, useLocation, useRoute } from "wouter";
import { Badge, Button, Empty, IconButton, QueryView, Row } from "../../ui";
import { NotRunning } from "../NotRunning";
import { Pane } from "../Pane";
import { useListeningPorts } from "./listening";
import styles from "./Ports.module.css";
import { isPublic, Preview } from "./Preview";

const MAX_PORT = 65_535;

export default function PortsTab({ sandbox }: { sandbox: models.Sandbox }) {
  if (sandbox.state === "running") return <Ports sandbox={sandbox} />;
  return (
    <Pane label="Preview">
      <NotRunning sandbox={sandbox} to="serve its ports" />
    </Pane>
  );
}

function Ports({ sandbox }: { sandbox: models.Sandbox }) {
  const [, params] = useRoute("/sandboxes/:id/ports/:port");
  const base = `/sandboxes/${sandbox.id}/ports`;
  const listening = useListeningPorts(sandbox);
  const shown = params && Number(params.port);
  const known = [
    ...(listening.data ?? []),
    ...(sandbox.public_ports ?? []),
    ...(shown ? [shown] : []),
  ];
  const ports = [...new Set(known)].sort((a, b) => a - b);
  if (shown !== null && !(Number.isInteger(shown) && shown >= 1 && shown <= MAX_PORT))
    return <Redirect replace to={base} />;

  return (
    <>
      <Row justify="between">
        <nav aria-label="Ports" className={styles.ports}>
          {ports.map((port) => (
            <Link
              key={port}
              href={`${base}/${port}`}
              aria-current={port === shown || undefined}
              data-listening={listening.data?.includes(port) || undefined}
            >
              {port}
              {isPublic(sandbox, port) && <Badge tone="warning">Public</Badge>}
            </Link>
          ))}
          <IconButton
            icon={RefreshCw}
            label="Look for ports again"
            busy={listening.isFetching}
            onClick={() => listening.refetch()}
          />
        </nav>
        <OtherPort base={base} />
      </Row>
      {shown ? (
        <Preview
          key={shown}
          sandbox={sandbox}
          port={shown}
          listening={listening.data?.includes(shown)}
          onReload={listening.refetch}
        />
      ) : (
        <Pane label="Preview">
          <QueryView
            query={listening}
            empty={
              <Empty icon={AppWindow} title="Nothing is listening">
                Start a server, such as <code>python3 -m http.server 8000</code>, and its port
                appears here.
              </Empty>
            }
          >
            {() => (
              <Empty icon={AppWindow} title="Choose a port">
                Its page is shown here, on an origin of its own, where it cannot reach the console
                or your key.
              </Empty>
            )}
          </QueryView>
        </Pane>
      )}
    </>
  );
}

function OtherPort({ base }: { base: string }) {
  const [, navigate] = useLocation();
  const [port, setPort] = useState("");
  return (
    <form
      className={styles.other}
      onSubmit={(event) => {
        event.preventDefault();
        navigate(`${base}/${Number(port)}`);
        setPort("");
      }}
    >
      <input
        type="number"
        aria-label="Another port"
        placeholder="Port"
        required
        min={1}
        max={MAX_PORT}
        value={port}
        onChange={({ target }) => setPort(target.value)}
      />
      <Button type="submit">Preview</Button>
    </form>
  );
}
