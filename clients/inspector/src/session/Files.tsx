import { NotFound, pb, SandlotError } from "@sandlot/client";
import { Download, File as FileIcon, Folder, Link2, RefreshCw, Upload } from "lucide-react";
import { Fragment, useMemo, useRef, useState } from "react";
import { save } from "../parts/browser";
import { Code } from "../parts/Code";
import { Button, Empty } from "../parts/controls";
import { ago, bytes, ms } from "../parts/format";
import { useAction, useLoaded, useNow } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import { isImage, Picture } from "../parts/Picture";
import { href } from "../route";
import { may } from "../server/caller";
import { all, calls, upload } from "../server/connection";
import type { Live } from "../server/live";

const { DIRECTORY, FILE, SYMLINK } = pb.File_Kind;
const MAX_PREVIEW_BYTES = 2 << 20;
const POLL_MS = 2000;

type Shown = { file: pb.File; entries?: pb.File[]; text?: string; image?: Blob };

const nameOf = (path: string) => path.split("/").at(-1) ?? "";

export function Files({ live, path }: { live: Live; path: string }) {
  const { info, transcript } = live;
  const { sandboxId } = info;
  const [reloads, setReloads] = useState(0);
  const [act, busy] = useAction();
  const picker = useRef<HTMLInputElement>(null);
  // It is read again whenever a turn ends, and now and then while one runs.
  const running = info.state === pb.Session_State.RUNNING;
  const now = useNow(running);
  const changes = useMemo(() => changedPaths(live), [live]);
  const work = transcript.entries.findLast(({ case: kind }) => kind === "turnEnd" || kind === "rewind")?.key;
  const { value: shown, error } = useLoaded(
    (signal) => load(sandboxId, path, signal),
    `${path} ${reloads} ${work} ${running && Math.floor(now / POLL_MS)}`,
  );
  const link = (to: string) => href("sessions", info.id, "files", to);
  const steps = path.split("/").filter(Boolean);

  async function download() {
    if (shown?.entries)
      save(
        await calls.download(calls.sandboxes.downloadArchive, { sandboxId, path }),
        `${nameOf(path) || "workspace"}.tar`,
      );
    else save(await calls.download(calls.sandboxes.readFile, { sandboxId, path }), nameOf(path));
  }

  async function uploadAll(files: File[]) {
    for (const file of files) {
      const target = { sandboxId, path: [...steps, file.name].join("/") };
      // The list may be old, so the server is asked.
      const taken = await calls.unary(calls.sandboxes.statFile, target).catch((error) => {
        if (!(error instanceof NotFound)) throw error;
      });
      if (taken && !confirm(`Replace ${file.name}?`)) continue;
      const query = { path: target.path, sizeBytes: String(file.size) };
      await upload("PUT", `/v1/sandboxes/${encodeURIComponent(sandboxId)}/files:write`, query, file);
      setReloads((n) => n + 1);
    }
  }

  return (
    <>
      <div className="toolbar">
        <nav className="crumbs" aria-label="Path">
          <a href={link("")} title={info.cwd}>
            Workspace
          </a>
          {steps.map((step, at) => (
            <Fragment key={at}>
              {" / "}
              <a href={link(steps.slice(0, at + 1).join("/"))}>{step}</a>
            </Fragment>
          ))}
        </nav>
        <input
          ref={picker}
          type="file"
          multiple
          hidden
          onChange={({ target }) => {
            const files = [...(target.files ?? [])];
            target.value = "";
            act(() => uploadAll(files));
          }}
        />
        <span className="push" />
        {shown?.entries && may("develop") && (
          <Button icon={Upload} title="Upload here" disabled={busy} onClick={() => picker.current?.click()} />
        )}
        <Button icon={Download} title="Download" disabled={busy || !shown} onClick={() => act(download)} />
        <Button icon={RefreshCw} title="Reload" onClick={() => setReloads(reloads + 1)} />
      </div>
      {error && <Empty title={error.message} />}
      {shown?.entries?.length === 0 && <Empty title="This folder is empty" />}
      {!!shown?.entries?.length && (
        <LongList key={shown.file.path} label="Files" className="files" rows={shown.entries}>
          {(file) => (
            <a key={file.path} href={link(file.path)}>
              {file.kind === DIRECTORY ? (
                <Folder className="accent" />
              ) : file.kind === SYMLINK ? (
                <Link2 />
              ) : (
                <FileIcon />
              )}
              <span className="clip">{nameOf(file.path)}</span>
              {changes.has(file.path) && <span className="tag warn">{changes.get(file.path)}</span>}
              <small className="push">{file.kind === FILE ? bytes(file.sizeBytes) : file.linkTarget}</small>
              <small>{ago(ms(file.modifyTime))}</small>
            </a>
          )}
        </LongList>
      )}
      {shown && !shown.entries && <Preview key={shown.file.path} {...shown} />}
    </>
  );
}

function Preview({ file, text, image }: Shown) {
  if (!text && !image) {
    const why =
      file.kind === SYMLINK
        ? `A link to ${file.linkTarget}`
        : text === ""
          ? "This file is empty"
          : "No preview";
    return (
      <Empty title={why}>
        {file.kind === FILE && text !== "" && <p>Download its {bytes(file.sizeBytes)} to see it.</p>}
      </Empty>
    );
  }
  return (
    <div className="page wide">
      {text ? <Code text={text} lines={2000} /> : <Picture content={image} name={file.path} />}
    </div>
  );
}

/** What turns that are not rewound have done to each file, and to the folders above it. */
function changedPaths({ transcript }: Live): Map<string, string> {
  const marks = new Map<string, string>();
  for (const entry of transcript.entries) {
    const done = entry.case === "item" && entry.value.status === pb.Item_Status.COMPLETED && entry.value.kind;
    const source = entry.case === "turnEnd" ? entry.value : done && done.case === "toolCall" && done.value;
    if (!source || transcript.forgottenTurnIds.has(entry.turnId)) continue;
    for (const { path, kind } of source.fileChanges) {
      for (const slash of path.matchAll(/\//g)) marks.set(path.slice(0, slash.index), "Changed");
      if (!marks.has(path)) marks.set(path, kind === pb.FileChange_Kind.ADDED ? "New" : "Changed");
    }
  }
  return marks;
}

async function load(sandboxId: string, path: string, signal: AbortSignal): Promise<Shown> {
  const { statFile, listFiles, readFile } = calls.sandboxes;
  const file = await calls.unary(statFile, { sandboxId, path }, { signal });
  if (file.kind === DIRECTORY || file.kind === SYMLINK) {
    try {
      const entries = await all(
        calls.list(listFiles, { sandboxId, path, pageSize: 1000 }, (page) => page.files, { signal }),
      );
      return {
        file,
        entries: entries.sort((a, b) => Number(b.kind === DIRECTORY) - Number(a.kind === DIRECTORY)),
      };
    } catch (error) {
      if (file.kind === DIRECTORY || !(error instanceof SandlotError)) throw error; // else it leads to no folder here
    }
  }
  if (file.kind !== FILE || file.sizeBytes > MAX_PREVIEW_BYTES) return { file };
  const content = await calls.download(readFile, { sandboxId, path }, { signal });
  if (isImage(path)) return { file, image: content };
  const text = await content.text();
  return text.includes("\0") ? { file } : { file, text };
}
