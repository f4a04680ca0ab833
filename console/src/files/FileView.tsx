import type { models } from "@coppice/sdk";
import { useQuery, useQueryClient } from "@tanstack/react-query";
import { FileQuestion, Save } from "lucide-react";
import { lazy, type ReactNode, Suspense, useEffect, useState } from "react";
import { errorCode, useAction } from "../api";
import { escapeControls } from "../diff/escape";
import { formatBytes } from "../format";
import { Badge, Button, Empty, Loading, QueryView, Row, Time, toast, useConfirm } from "../ui";
import { type FileContent, MAX_TEXT_BYTES, readContent } from "./content";
import { type Draft, updateDraft, useDraft } from "./drafts";
import styles from "./Files.module.css";
import { type Files, isRegular } from "./source";

const Editor = lazy(() => import("./Editor"));

interface FileProps {
  files: Files;
  entry: models.Entry;
}

const contentKey = ({ files, entry }: FileProps) => [
  ...files.queryKey,
  "content",
  entry.path,
  entry.path_base64,
];

const wholeText = (text: string): FileContent => ({
  kind: "text",
  text,
  truncated: false,
  exact: true,
});

export function FileView(props: FileProps) {
  const { files, entry } = props;
  const content = useQuery({
    queryKey: contentKey(props),
    queryFn: ({ signal }) => readContent(files, entry, signal),
    enabled: isRegular(entry),
    gcTime: 0,
  });
  const draft = useDraft(files.source, entry.path);
  if (!isRegular(entry)) {
    return (
      <NoPreview {...props}>
        {entry.kind === "symlink"
          ? "This symlink does not lead to a file."
          : "It is a socket, a FIFO or a device."}
      </NoPreview>
    );
  }
  // Edits stay on the screen whatever has become of the file, so that they can still be saved.
  const edited = draft && { ...content, data: wholeText(draft.base), error: null };
  return (
    <QueryView query={edited ?? content}>
      {(content) => {
        if (content.kind === "text") return <TextFile {...props} content={content} draft={draft} />;
        if (content.kind === "image") return <ImageFile {...props} blob={content.blob} />;
        return (
          <NoPreview {...props}>
            It is neither text nor a small image. Download it to open it.
          </NoPreview>
        );
      }}
    </QueryView>
  );
}

function Attributes({ entry, children }: { entry: models.Entry; children?: ReactNode }) {
  return (
    <div className={styles.attributes}>
      <span>
        {entry.target ? `Link to ${escapeControls(entry.target)}` : formatBytes(entry.size_bytes)} ·
        changed <Time at={entry.modified_at} /> · {escapeControls(`${entry.owner}:${entry.group}`)}{" "}
        · mode {entry.mode}
      </span>
      <Row>{children}</Row>
    </div>
  );
}

function NoPreview({ entry, children }: FileProps & { children: ReactNode }) {
  return (
    <>
      <Attributes entry={entry} />
      <Empty icon={FileQuestion} title="This cannot be shown">
        {children}
      </Empty>
    </>
  );
}

function ImageFile({ blob, ...props }: FileProps & { blob: Blob }) {
  const [url, setUrl] = useState<string>();
  const [broken, setBroken] = useState<Blob>();
  useEffect(() => {
    const url = URL.createObjectURL(blob);
    setUrl(url);
    return () => URL.revokeObjectURL(url);
  }, [blob]);

  if (broken === blob)
    return <NoPreview {...props}>It is not the image that its name suggests.</NoPreview>;
  return (
    <>
      <Attributes entry={props.entry} />
      <div className={styles.image}>
        {url && <img src={url} alt={props.entry.name} onError={() => setBroken(blob)} />}
      </div>
    </>
  );
}

function TextFile({
  content,
  draft,
  ...props
}: FileProps & { content: Extract<FileContent, { kind: "text" }>; draft: Draft | undefined }) {
  const { files, entry } = props;
  const { source, writer } = files;
  const queries = useQueryClient();
  const confirm = useConfirm();
  const editable = !!writer && content.exact;

  async function write(text: string) {
    await writer?.write(source.id, entry.path, text, { generation: source.generation });
    await queries.cancelQueries({ queryKey: contentKey(props) });
    queries.setQueryData(contentKey(props), wholeText(text));
    // What was typed during the request is still to be saved.
    updateDraft(source, entry.path, (latest) => ({
      base: text,
      text: latest?.text ?? text,
      entry,
    }));
    toast("Saved");
    void queries.invalidateQueries({ queryKey: [...files.queryKey, "stat"] });
  }

  // An agent may be at work on the same file, so it is read again before it is replaced.
  const save = useAction(async () => {
    if (!draft) return;
    const current = await readContent(files, entry).catch((error) => {
      if (errorCode(error) !== "not_found") throw error;
    });
    if (current?.kind === "text" && current.exact && current.text === draft.base)
      return write(draft.text);
    confirm({
      title: "This file has changed",
      body: `Something else ${current ? "changed" : "removed"} it after you began to edit. If you save your version, that change is lost.`,
      submit: "Overwrite",
      run: () => write(draft.text),
    });
  });

  const discard = () =>
    confirm({
      title: "Discard your edits?",
      body: "What you have typed since the last save is lost.",
      submit: "Discard",
      run() {
        updateDraft(source, entry.path, () => undefined);
        void queries.invalidateQueries({ queryKey: contentKey(props) });
      },
    });

  return (
    <>
      <Attributes entry={entry}>
        {content.truncated && (
          <Badge tone="warning">Only the first {formatBytes(MAX_TEXT_BYTES)}</Badge>
        )}
        {!content.truncated && !content.exact && <Badge tone="warning">Not UTF-8</Badge>}
        {!editable && <Badge>Read-only</Badge>}
        {draft && <Badge tone="warning">Not saved</Badge>}
        {draft && (
          <Button size="sm" onClick={discard}>
            Discard
          </Button>
        )}
        {editable && (
          <Button
            size="sm"
            variant={draft && "primary"}
            icon={Save}
            disabled={!draft}
            busy={save.isPending}
            aria-keyshortcuts="Control+S"
            onClick={() => save.mutate()}
          >
            Save
          </Button>
        )}
      </Attributes>
      <Suspense fallback={<Loading />}>
        <Editor
          path={entry.path}
          text={draft?.text ?? content.text}
          readOnly={!editable}
          onChange={(text) =>
            updateDraft(source, entry.path, (latest) => ({
              entry,
              base: latest?.base ?? content.text,
              text,
            }))
          }
          onSave={() => editable && !save.isPending && save.mutate()}
        />
      </Suspense>
    </>
  );
}
