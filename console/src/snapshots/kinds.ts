interface KindDescription {
  label: string;
  /** How long a snapshot of this kind is kept. */
  lifetime: string;
}

export const KINDS: Record<string, KindDescription> = {
  user: {
    label: "Manual",
    lifetime: "It is kept until it is deleted or expires, even after its sandbox is gone.",
  },
  branch: { label: "Branch point", lifetime: "It is kept while a sandbox descends from it." },
  suspend: { label: "Suspend point", lifetime: "It is kept until its sandbox's next snapshot." },
  checkpoint: { label: "Checkpoint", lifetime: "It is kept until its sandbox's next snapshot." },
  step: { label: "Step", lifetime: "It is kept while a step of a timeline has it." },
};

/** A kind that a later release adds is shown by its name. */
export function describeKind(kind: string): KindDescription {
  return KINDS[kind] ?? { label: kind, lifetime: "" };
}
