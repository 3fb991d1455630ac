import { pb } from "@sandlot/client";
import { Download, File as FileIcon, Folder, Link2, RefreshCw, Upload } from "lucide-react";
import { Fragment, useEffect, useRef, useState } from "react";
import { save } from "../parts/browser";
import { Code } from "../parts/Code";
import { Button, Empty } from "../parts/controls";
import { ago, bytes, ms } from "../parts/format";
import { useAction, useLoaded } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import { href } from "../route";
import { all, calls } from "../server/connection";
import type { Live } from "../server/live";
import { token } from "../server/token";

const { DIRECTORY, FILE, SYMLINK } = pb.File_Kind;
const MAX_PREVIEW_BYTES = 2 << 20;
const IMAGE = /\.(png|jpe?g|gif|webp)$/i;

type Shown = { file: pb.File; entries?: pb.File[]; text?: string; image?: Blob };

const nameOf = (path: string) => path.split("/").at(-1) ?? "";

export function Files({ live: { info, transcript }, path }: { live: Live; path: string }) {
  const { sandboxId } = info;
  const [reloads, setReloads] = useState(0);
  const [act, busy] = useAction();
  const picker = useRef<HTMLInputElement>(null);
  // It is read again whenever the agent has finished something.
  const work = transcript.entries.findLast(({ case: kind }) => kind === "turnEnd" || kind === "rewind")?.key;
  const { value: shown, error } = useLoaded(
    (signal) => load(sandboxId, path, signal),
    `${path} ${reloads} ${work}`,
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
      const taken = shown?.entries?.some((entry) => nameOf(entry.path) === file.name);
      if (!taken || confirm(`Replace ${file.name}?`))
        await upload(sandboxId, [...steps, file.name].join("/"), file);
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
        {shown?.entries && (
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
  const [url, setUrl] = useState<string>();
  useEffect(() => {
    if (!image) return;
    const made = URL.createObjectURL(image);
    setUrl(made);
    return () => URL.revokeObjectURL(made);
  }, [image]);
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
      {text ? <Code text={text} lines={2000} /> : <img src={url} alt={file.path} />}
    </div>
  );
}

async function load(sandboxId: string, path: string, signal: AbortSignal): Promise<Shown> {
  const { statFile, listFiles, readFile } = calls.sandboxes;
  const file = await calls.unary(statFile, { sandboxId, path }, { signal });
  if (file.kind === DIRECTORY) {
    const entries = await all(
      calls.list(listFiles, { sandboxId, path, pageSize: 1000 }, (page) => page.files, { signal }),
    );
    return {
      file,
      entries: entries.sort((a, b) => Number(b.kind === DIRECTORY) - Number(a.kind === DIRECTORY)),
    };
  }
  if (file.kind !== FILE || file.sizeBytes > MAX_PREVIEW_BYTES) return { file };
  const content = await calls.download(readFile, { sandboxId, path }, { signal });
  if (IMAGE.test(path)) return { file, image: new Blob([content], { type: "image/png" }) }; // browsers tell the kinds apart
  const text = await content.text();
  return text.includes("\0") ? { file } : { file, text };
}

/** Over plain HTTP, since gRPC-Web cannot stream a request. */
async function upload(sandboxId: string, path: string, file: File): Promise<void> {
  const query = new URLSearchParams({ path, sizeBytes: String(file.size) });
  const response = await fetch(`/v1/sandboxes/${encodeURIComponent(sandboxId)}/files:write?${query}`, {
    method: "PUT",
    headers: { authorization: `Bearer ${token()}` },
    body: file,
  });
  if (!response.ok) throw new Error((await response.json()).message);
}
