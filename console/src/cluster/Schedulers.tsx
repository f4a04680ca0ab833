import type { models } from "@coppice/sdk";
import { Plus, Trash2 } from "lucide-react";
import { useState } from "react";
import { plural } from "../format";
import {
  Badge,
  Button,
  Card,
  Field,
  FormDialog,
  Muted,
  menuColumn,
  Table,
  toast,
  useConfirm,
} from "../ui";
import { useClusterChange } from "./queries";

export function Schedulers({ cluster }: { cluster: models.Cluster }) {
  const { id, term, members, problem } = cluster;
  const [adding, setAdding] = useState(false);
  const confirm = useConfirm();
  const change = useClusterChange();
  // The one scheduler of `coppice dev` has no address at which others could reach it.
  const canChange = !problem && members.some(({ endpoint }) => /:\d+$/.test(endpoint));

  function remove({ name }: models.Member) {
    const others = members.filter((member) => member.voter && member.name !== name);
    confirm({
      title: `Remove ${name}?`,
      body: `It loses its vote, and can return only with an empty data directory. ${resilience(others)}`,
      submit: "Remove",
      run: () => change((client) => client.cluster.members.remove(name)),
    });
  }

  return (
    <Card
      title="Schedulers"
      description={id && `Cluster ${id}, in term ${term}.`}
      actions={
        canChange && (
          <Button size="sm" icon={Plus} onClick={() => setAdding(true)}>
            Add scheduler
          </Button>
        )
      }
      flush
    >
      <Table
        label="Schedulers"
        rows={members}
        rowKey={({ name, endpoint }) => name || endpoint}
        columns={[
          { header: "Name", cell: ({ name, endpoint }) => name || endpoint },
          !problem && { header: "Role", cell: role },
          { header: "State", cell: (member) => <MemberState member={member} /> },
          !problem && {
            header: "Address",
            optional: true,
            cell: ({ endpoint }) => (endpoint ? <code>{endpoint}</code> : <Muted>Local</Muted>),
          },
          canChange &&
            members.length > 1 &&
            menuColumn<models.Member>(
              ({ name }) => name,
              (member) => [
                { label: "Remove", icon: Trash2, danger: true, onSelect: () => remove(member) },
              ],
            ),
        ]}
      />
      {adding && <AddSchedulerDialog onClose={() => setAdding(false)} />}
    </Card>
  );
}

/** How many more failures a group of these voters survives. A silent one has failed already. */
function resilience(voters: readonly models.Member[]): string {
  const majority = Math.floor(voters.length / 2) + 1;
  const spare = voters.filter(({ reachable }) => reachable).length - majority;
  if (spare < 0) return "Too few of the others answer, so the cluster would have no leader.";
  if (spare === 0) return "If one more scheduler then fails, the cluster has no leader.";
  return `The cluster can then survive the loss of ${plural(spare, "more scheduler")}.`;
}

function role({ leader, voter }: models.Member): string {
  if (leader) return "Leader";
  return voter ? "Follower" : "Joining";
}

function MemberState({ member: { reachable, behind } }: { member: models.Member }) {
  if (!reachable) {
    return (
      <Badge tone="danger" dot>
        Silent
      </Badge>
    );
  }
  return (
    <Badge tone={behind > 0 ? "info" : "success"} dot>
      {behind > 0 ? `${plural(behind, "entry", "entries")} behind` : "Healthy"}
    </Badge>
  );
}

function AddSchedulerDialog({ onClose }: { onClose: () => void }) {
  const [name, setName] = useState("");
  const [endpoint, setEndpoint] = useState("");
  const change = useClusterChange();
  async function add() {
    await change((client) => client.cluster.members.add({ name, endpoint }));
    toast(`${name} has caught up, and votes`);
  }
  return (
    <FormDialog title="Add a scheduler" submit="Add" onSubmit={add} onClose={onClose}>
      <Field label="Name" hint="As in its certificate.">
        <input required value={name} onChange={({ target }) => setName(target.value.trim())} />
      </Field>
      <Field label="Address" hint="It must be running there already, with an empty data directory.">
        <input
          required
          placeholder="10.0.0.4:7870"
          value={endpoint}
          onChange={({ target }) => setEndpoint(target.value.trim())}
        />
      </Field>
    </FormDialog>
  );
}
