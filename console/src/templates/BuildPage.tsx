import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Ban, Plus } from "lucide-react";
import { errorMessage, useCan, useClient, useInvalidate } from "../api";
import { escapeControls } from "../diff/escape";
import { Pane } from "../sandbox/Pane";
import {
  Button,
  ButtonLink,
  Empty,
  Loading,
  Notice,
  Page,
  QueryView,
  Row,
  Time,
  useConfirm,
} from "../ui";
import styles from "./BuildPage.module.css";
import { LogLines } from "./LogLines";
import {
  BuildBadge,
  describeDuration,
  describeSize,
  newSandboxHref,
  Tags,
  wasCancelled,
} from "./labels";
import { useBuildLog } from "./log";

export function BuildPage({ id }: { id: string }) {
  const client = useClient();
  const canManage = useCan()("manage", "tenant");
  const query = useQuery({
    queryKey: ["build", id],
    queryFn: ({ signal }) => client.builds.get(id, { signal }),
  });
  const build = query.data;
  const crumbs = [{ label: "Templates", href: "/templates" }];
  if (build) crumbs.push({ label: build.template, href: `/templates/${build.template}` });

  return (
    <Page
      title={id}
      crumbs={crumbs}
      badge={build && <BuildBadge build={build} />}
      description={build && <Summary build={build} />}
      actions={build && canManage && <Actions build={build} />}
      fill
    >
      <QueryView query={query}>{(build) => <Log build={build} />}</QueryView>
    </Page>
  );
}

function Summary({ build }: { build: models.Build }) {
  return (
    <Row>
      <span>
        Started <Time at={build.created_at} />
        {build.ended_at && `, took ${describeDuration(build)}`} · {describeSize(build)}
      </span>
      <Tags tags={build.tags} />
    </Row>
  );
}

function Actions({ build: { id, template, state } }: { build: models.Build }) {
  const [client, confirm, reload] = [useClient(), useConfirm(), useInvalidate("build", id)];
  const cancel = () =>
    confirm({
      title: "Stop this build?",
      body: "It makes no version. The steps that it has finished stay cached for the next build, and the template's present version stays in service.",
      submit: "Stop the build",
      run: () => client.builds.cancel(id).then(reload),
    });
  return state === "building" ? (
    <Button icon={Ban} onClick={cancel}>
      Stop
    </Button>
  ) : (
    state === "ready" && (
      <ButtonLink variant="primary" icon={Plus} href={newSandboxHref(`${template}@${id}`)}>
        New sandbox
      </ButtonLink>
    )
  );
}

function Log({ build }: { build: models.Build }) {
  const [{ lines, ended, error }, retry] = useBuildLog(build.id, useInvalidate("build", build.id));
  const cancelled = wasCancelled(build);
  return (
    <>
      {build.error && (
        <Notice
          tone={cancelled ? "info" : "danger"}
          title={cancelled ? "The build was cancelled" : "The build failed"}
        >
          {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it. */}
          <pre className={styles.error} tabIndex={0}>
            {build.error.message.split("\n").map(escapeControls).join("\n")}
          </pre>
        </Notice>
      )}
      {error !== undefined && (
        <Notice
          tone="warning"
          title="The log could not be read"
          actions={<Button onClick={retry}>Retry</Button>}
        >
          {errorMessage(error)}
        </Notice>
      )}
      <Pane label="Log">
        {lines.length > 0 ? (
          <LogLines lines={lines} endedAt={build.ended_at} />
        ) : ended ? (
          <Empty title="This build logged nothing" />
        ) : (
          !error && <Loading />
        )}
      </Pane>
    </>
  );
}
