import { Box, Plus } from "lucide-react";
import { useState } from "react";
import { Link } from "wouter";
import { useCan } from "../api";
import { ButtonLink, CodeBlock, Empty, Segmented } from "../ui";
import styles from "./SandboxList.module.css";

const EXAMPLES = {
  "Command line": `box=$(coppice create --timeline 50)
coppice exec "$box" -- python3 -c 'print(6 * 7)'`,
  Python: `from coppice import Sandbox

box = Sandbox.create(timeline=50)
print(box.run("echo hi").stdout)`,
  TypeScript: `import { Sandbox } from "@coppice/sdk";

const box = await Sandbox.create({ timeline: 50 });
console.log((await box.run("echo hi")).stdout);`,
};
type Language = keyof typeof EXAMPLES;

/** What the list shows before there is any sandbox. */
export function GettingStarted() {
  const [language, setLanguage] = useState<Language>("Command line");
  const deleted = (
    <ButtonLink href="/sandboxes?state=deleted" variant="ghost">
      See deleted ones
    </ButtonLink>
  );
  if (!useCan()("manage")) {
    return (
      <Empty icon={Box} title="No sandboxes yet" action={deleted}>
        Sandboxes that your key can see appear here as they start.
      </Empty>
    );
  }
  return (
    <>
      <Empty
        icon={Box}
        title="Start your first sandbox"
        action={
          <>
            <ButtonLink href="/sandboxes?new=1" variant="primary" icon={Plus}>
              Create a sandbox
            </ButtonLink>
            {deleted}
          </>
        }
      >
        A sandbox is a Linux machine for an agent. You can branch it while it runs, see what each
        command changed, and undo it.
      </Empty>
      <div className={styles.examples}>
        <div>
          <h2>Or start one from code</h2>
          <Segmented
            label="Language"
            value={language}
            onChange={setLanguage}
            options={(Object.keys(EXAMPLES) as Language[]).map((value) => ({
              value,
              label: value,
            }))}
          />
          <CodeBlock code={EXAMPLES[language]} label="the example" />
          <p>
            It appears here as it starts. Beside <code>coppice dev</code> there is nothing to
            configure. Elsewhere, set <code>COPPICE_URL</code> to <code>{location.origin}</code>,
            and <code>COPPICE_API_KEY</code> to <Link href="/keys">a key</Link>.
          </p>
        </div>
      </div>
    </>
  );
}
