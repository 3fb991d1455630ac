import { pb } from "@sandlot/client";
import { ArrowUp, Paperclip, Square, X } from "lucide-react";
import { type KeyboardEvent, useRef, useState } from "react";
import { Button, CopyCurl } from "../parts/controls";
import { firstLine } from "../parts/format";
import { useAction, useKept, useKeys } from "../parts/hooks";
import { asCurl } from "../server/curl";
import type { Live } from "../server/live";

const { QUEUED, ENDED } = pb.Turn_State;
const MAX_ATTACHED_BYTES = 32 << 20;

export const draftKey = (sessionId: string) => `draft ${sessionId}`;

export function Composer({ live: { session, transcript } }: { live: Live }) {
  const [draft, setDraft] = useKept(draftKey(session.id), "");
  const [files, setFiles] = useState<File[]>([]);
  const [act, busy] = useAction();
  const [cancel] = useAction();
  const input = useRef<HTMLTextAreaElement>(null);
  const picker = useRef<HTMLInputElement>(null);
  useKeys({ "/": () => input.current?.focus() });

  const [current, ...queued] = [...transcript.turns.values()].filter((turn) => turn.state !== ENDED);
  const ready = !busy && draft.trim() !== "";
  const steerable = current && current.state !== QUEUED && !files.length;

  // The draft stays until the server has accepted it.
  const send = (command: () => Promise<unknown>) =>
    ready &&
    act(async () => {
      await command();
      setDraft("");
      setFiles([]);
    });
  const run = () => send(async () => session.run(draft, { attachments: await attachments(files) }));
  const steer = () => current && send(() => session.steer(current.id, draft));

  function onKeyDown(event: KeyboardEvent<HTMLElement>) {
    if (event.key === "Escape") event.currentTarget.blur();
    const touch = matchMedia("(pointer: coarse)").matches; // which has no Shift for a new line
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing || touch) return;
    event.preventDefault();
    if (steerable && (event.ctrlKey || event.metaKey)) steer();
    else run();
  }

  return (
    <>
      {queued.map((turn) => (
        <div key={turn.id} className="queued">
          <span className="tag">Queued</span>
          <span className="clip">{firstLine(turn.prompt)}</span>
          <Button
            className="push"
            icon={X}
            title="Remove from the queue"
            onClick={() => cancel(() => session.cancel(turn.id))}
          />
        </div>
      ))}
      <div className="composer">
        <textarea
          ref={input}
          rows={1}
          aria-label="Prompt"
          placeholder={current ? "Queue or steer" : "Write a prompt"}
          value={draft}
          readOnly={busy}
          onChange={(event) => setDraft(event.target.value)}
          onKeyDown={onKeyDown}
          onPaste={(event) => setFiles([...files, ...event.clipboardData.files])}
        />
        <div className="actions">
          <input
            ref={picker}
            type="file"
            multiple
            hidden
            onChange={({ target }) => {
              setFiles([...files, ...(target.files ?? [])]);
              target.value = "";
            }}
          />
          <Button icon={Paperclip} title="Attach files" onClick={() => picker.current?.click()} />
          {files.map((file, at) => (
            <Button key={at} className="tag" title="Remove" onClick={() => setFiles(files.toSpliced(at, 1))}>
              {file.name} <X />
            </Button>
          ))}
          {ready && !files.length && (
            <span className="wide-only">
              <CopyCurl
                command={() =>
                  asCurl(pb.AgentService.method.runTurn, { sessionId: session.id, turn: { prompt: draft } })
                }
              />
            </span>
          )}

          {current && (
            <Button icon={Square} onClick={() => cancel(() => session.cancel(current.id))}>
              Stop
            </Button>
          )}
          {steerable && ready && (
            <Button title="Add this to the running turn (Ctrl+Enter)" onClick={steer}>
              Steer
            </Button>
          )}
          {(!current || draft) && (
            <Button className="primary" icon={ArrowUp} disabled={!ready} onClick={run}>
              {current ? "Queue" : "Send"}
            </Button>
          )}
        </div>
      </div>
    </>
  );
}

function attachments(files: File[]) {
  if (files.reduce((sum, file) => sum + file.size, 0) > MAX_ATTACHED_BYTES) {
    throw new Error("Attachments may be 32 MiB in all. Upload larger files in the Files tab.");
  }
  return Promise.all(
    files.map(async (file) => ({ name: file.name, data: new Uint8Array(await file.arrayBuffer()) })),
  );
}
