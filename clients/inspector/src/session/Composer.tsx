import { pb } from "@sandlot/client";
import { ArrowUp, Paperclip, Square, X } from "lucide-react";
import { type KeyboardEvent, useRef } from "react";
import { Button, CopyCurl } from "../parts/controls";
import { bytes, firstLine } from "../parts/format";
import { useAction, useKept, useKeys, useLoaded, useSettled } from "../parts/hooks";
import { isImage, Picture } from "../parts/Picture";
import { toast } from "../parts/Toast";
import { given, Variables } from "../parts/Variables";
import { may } from "../server/caller";
import { calls } from "../server/connection";
import { asCurl } from "../server/curl";
import type { Live } from "../server/live";
import { observable } from "../server/observable";

const { QUEUED, ENDED } = pb.Turn_State;
const MAX_REQUEST_BYTES = 32 << 20;
const ROOM_BYTES = 64 << 10; // for the rest of the request

/** By session. They outlive the view, though not a reload. */
const attached = observable<Record<string, File[]>>({});

export const draftKey = (sessionId: string) => `draft ${sessionId}`;
export const variablesKey = (sessionId: string) => `variables ${sessionId}`;

export function Composer({ live: { session, transcript, info } }: { live: Live }) {
  const [draft, setDraft] = useKept(draftKey(session.id), "");
  const [values, setValues] = useKept<Record<string, string>>(variablesKey(session.id), {});
  const { value: names = [] } = useLoaded(async (signal) =>
    info.profile && may("browse")
      ? (await calls.unary(calls.agents.getProfile, { profileId: info.profile }, { signal })).variables
      : [],
  );
  const variables = given(names, values);
  const files = attached.useValue()[session.id] ?? [];
  const setFiles = (next: File[]) => attached.set({ ...attached.get(), [session.id]: next });
  const [act, busy] = useAction();
  const [cancel] = useAction();
  const input = useRef<HTMLTextAreaElement>(null);
  const picker = useRef<HTMLInputElement>(null);
  useKeys({ "/": () => input.current?.focus() });

  const [current, ...queued] = [...transcript.turns.values()].filter((turn) => turn.state !== ENDED);
  const ready = !busy && draft.trim() !== "";
  const steerable = current && current.state !== QUEUED && !files.length;

  const stoppable = useSettled(current?.id);

  function attach(picked: Iterable<File>) {
    const kept = [...files];
    for (const file of picked) {
      const room = MAX_REQUEST_BYTES - ROOM_BYTES - new Blob([draft, ...kept]).size;
      const tooLarge = `${file.name} (${bytes(file.size)}) is not attached: a prompt with its files must stay under 32 MiB.`;
      if (file.size <= room) kept.push(file);
      else toast(`${tooLarge} Upload it in the Files tab.`, "bad");
    }
    setFiles(kept);
  }

  // The draft stays until the server has accepted it.
  const send = (command: () => Promise<unknown>) =>
    ready &&
    act(async () => {
      await command();
      setDraft("");
      setFiles([]);
    });
  const run = () =>
    send(async () => session.run(draft, { variables, attachments: await attachments(files) }));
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
      <Variables names={names} values={values} onChange={setValues} />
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
          onPaste={(event) => attach(event.clipboardData.files)}
        />
        <div className="actions">
          <input
            ref={picker}
            type="file"
            multiple
            hidden
            onChange={({ target }) => {
              attach(target.files ?? []);
              target.value = "";
            }}
          />
          <Button icon={Paperclip} title="Attach files" onClick={() => picker.current?.click()} />
          {files.map((file, at) => (
            <Button key={at} className="tag" title="Remove" onClick={() => setFiles(files.toSpliced(at, 1))}>
              {isImage(file.name, file.type) && <Picture className="thumbnail" content={file} name="" />}
              {file.name} <X />
            </Button>
          ))}
          {ready && !files.length && (
            <span className="wide-only">
              <CopyCurl
                command={() =>
                  asCurl(pb.AgentService.method.runTurn, {
                    sessionId: session.id,
                    turn: { prompt: draft, variables },
                  })
                }
              />
            </span>
          )}

          {/* Each keeps its place, so that Stop never comes under the pointer. */}
          {current && (
            <>
              <Button
                icon={Square}
                disabled={!stoppable}
                onClick={() => cancel(() => session.cancel(current.id))}
              >
                Stop
              </Button>
              <Button
                title="Add this to the running turn (Ctrl+Enter)"
                disabled={!steerable || !ready}
                onClick={steer}
              >
                Steer
              </Button>
            </>
          )}
          <Button className="primary" icon={ArrowUp} disabled={!ready} onClick={run}>
            {current ? "Queue" : "Send"}
          </Button>
        </div>
      </div>
    </>
  );
}

function attachments(files: File[]) {
  return Promise.all(
    files.map(async (file) => ({ name: file.name, data: new Uint8Array(await file.arrayBuffer()) })),
  );
}
