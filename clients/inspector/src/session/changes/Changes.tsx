/** The session's work, to review, comment on and push. */

import type { pb } from "@sandlot/client";
import { File as FileIcon, Folder, GitBranch, ListTree, MessageSquare } from "lucide-react";
import { useMemo, useRef, useState } from "react";
import type { VirtualizerHandle } from "virtua";
import { Code } from "../../parts/Code";
import { Button, Dialog, Empty, Field } from "../../parts/controls";
import { firstLine, plural, visible } from "../../parts/format";
import { useKept, useLoaded } from "../../parts/hooks";
import { LongList } from "../../parts/LongList";
import { toast } from "../../parts/Toast";
import { given } from "../../parts/Variables";
import { go } from "../../route";
import { may } from "../../server/caller";
import type { Live } from "../../server/live";
import { variablesKey } from "../Composer";
import { asPrompt, type Comment, type Comments } from "./comments";
import { RowView } from "./RowView";
import { type File, filesOf, rowsOf, treeOf } from "./rows";

export default function Changes({ live }: { live: Live }) {
  const { session, transcript, info } = live;
  const [range, setRange] = useKept(`range ${info.id}`, { fromTurnId: "", toTurnId: "" });
  const [split, setSplit] = useKept("side by side", false);
  const [folded, setFolded] = useKept<string[]>(`folded ${info.id}`, []);
  const [comments, setComments] = useKept<Comments>(`comments ${info.id}`, {});
  const [variables] = useKept<Record<string, string>>(variablesKey(info.id), {});
  const [treeOpen, setTreeOpen] = useState(false);
  const [sending, setSending] = useState(false);
  const [pushing, setPushing] = useState<pb.Diff>();
  const list = useRef<VirtualizerHandle>(null);

  const work = transcript.entries.findLast(({ case: kind }) => kind === "turnEnd" || kind === "rewind")?.key;
  const isWhole = !range.fromTurnId && !range.toTurnId;
  const { value, error } = useLoaded(
    async (signal) => ({ isWhole, diff: await session.diff(range, { signal }) }),
    `${range.fromTurnId} ${range.toTurnId} ${work}`,
  );
  const diff = value?.diff;
  const files = useMemo(() => (diff ? filesOf(diff) : []), [diff]);
  const rows = useMemo(() => rowsOf(files, split, folded), [files, split, folded]);
  const tree = useMemo(() => treeOf(files), [files]);
  const written = Object.values(comments).filter(({ text }) => text.trim());

  function setComment(key: string, comment?: Comment) {
    const { [key]: _, ...others } = comments;
    setComments(comment ? { ...comments, [key]: comment } : others);
  }

  function show(file: File) {
    setTreeOpen(false);
    list.current?.scrollToIndex(rows.findIndex((row) => row.file === file));
  }

  async function send() {
    await session.run(asPrompt(written), { variables: given(Object.keys(variables), variables) });
    setComments({});
    go("sessions", info.id);
  }

  const turnChoice = (name: keyof typeof range, label: string, open: string) => (
    <select
      aria-label={label}
      value={range[name]}
      onChange={({ target }) => setRange({ ...range, [name]: target.value })}
    >
      <option value="">{open}</option>
      {[...transcript.turns.values()].map(
        ({ id, prompt, startTime, endTime }, at) =>
          startTime &&
          endTime && (
            <option key={id} value={id}>
              {at + 1}. {firstLine(prompt).slice(0, 30)}
            </option>
          ),
      )}
    </select>
  );

  return (
    <>
      <div className="toolbar wraps">
        <span className="phone-only">
          <Button
            icon={ListTree}
            title="Changed files"
            aria-pressed={treeOpen}
            onClick={() => setTreeOpen(!treeOpen)}
          />
        </span>
        {turnChoice("fromTurnId", "From turn", "From the start")}
        {turnChoice("toTurnId", "To turn", "To the latest")}
        <Button aria-pressed={split} onClick={() => setSplit(!split)}>
          Side by side
        </Button>
        <small className="push" role="status">
          {diff && `${plural(diff.totalFiles, "file")}, +${diff.addedLines} −${diff.removedLines}`}
        </small>
        {written.length > 0 && (
          <Button icon={MessageSquare} onClick={() => setSending(true)}>
            Send {plural(written.length, "comment")}
          </Button>
        )}
        {info.gitUrl && may("develop") && (
          <Button
            className="primary"
            icon={GitBranch}
            title={isWhole ? undefined : "A push holds the whole session. Show all of it first"}
            disabled={!isWhole || !value?.isWhole || !files.length}
            onClick={() => setPushing(diff)}
          >
            Push
          </Button>
        )}
      </div>
      {error && <Empty title={error.message} />}
      {diff && !files.length && <Empty title="No file has changed" />}
      {files.length > 0 && (
        <div className={treeOpen ? "review tree-open" : "review"}>
          <LongList label="Changed files" className="tree" rows={tree}>
            {({ path, name, depth, file }) => (
              <div key={path} style={{ paddingLeft: Math.min(depth, 8) * 12 }}>
                {file ? (
                  <button type="button" title={path} onClick={() => show(file)}>
                    <FileIcon className={["", "good", "", "bad"][file.change.kind]} />
                    <span className="clip">{visible(name)}</span>
                  </button>
                ) : (
                  <span className="muted">
                    <Folder /> <span className="clip">{visible(name)}</span>
                  </span>
                )}
              </div>
            )}
          </LongList>
          <LongList label="Changes" className="changes" rows={rows} handle={list}>
            {(row) => {
              const { path } = row.file.change;
              const isFolded = folded.includes(path);
              const fold = () =>
                setFolded(isFolded ? folded.filter((each) => each !== path) : [...folded, path]);
              return (
                <RowView
                  key={`${row.places} ${path}`}
                  row={row}
                  folded={isFolded}
                  fold={fold}
                  comments={comments}
                  setComment={setComment}
                />
              );
            }}
          </LongList>
        </div>
      )}
      {sending && (
        <Dialog title="Send the comments" wide onClose={() => setSending(false)} confirm={["Send", send]}>
          <Code text={asPrompt(written)} lines={200} />
        </Dialog>
      )}
      {pushing && <Push live={live} shown={pushing} close={() => setPushing(undefined)} />}
    </>
  );
}

/** `shown` is the diff as it was when the dialog opened. The server refuses if the work is no longer that. */
function Push({
  live: { session, info, transcript },
  shown,
  close,
}: {
  live: Live;
  shown: pb.Diff;
  close: () => void;
}) {
  const earlier = transcript.entries.findLast((entry) => entry.case === "push");
  async function push(form: FormData) {
    const [branch, message] = ["branch", "message"].map((name) => String(form.get(name)).trim());
    const pushed = await session.push({ branch, message, expectedDigest: shown.digest });
    toast(`Pushed ${pushed.branch}`);
  }
  return (
    <Dialog title="Push" onClose={close} confirm={["Push", push]}>
      <p>
        The {plural(shown.totalFiles, "file")} that you see will go to {info.gitUrl}.
      </p>
      <Field label="Branch">
        <input name="branch" required defaultValue={earlier?.value.branch ?? `sandlot/${info.id}`} />
      </Field>
      <Field label="Message, for what is not committed">
        <input name="message" placeholder="From the first prompt" />
      </Field>
    </Dialog>
  );
}
