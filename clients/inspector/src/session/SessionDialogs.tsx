import { toJsonString } from "@bufbuild/protobuf";
import { pb, type Settings } from "@sandlot/client";
import { useEffect, useState } from "react";
import { type AgentChoice, AgentFields } from "../parts/AgentFields";
import { Code } from "../parts/Code";
import { Dialog, Field } from "../parts/controls";
import { Diffs } from "../parts/Diff";
import { firstLine, plural } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { go } from "../route";
import { all, client } from "../server/connection";
import type { Live } from "../server/live";
import { observable } from "../server/observable";
import { refreshSessions, sessions, titleOf } from "../server/sessions";

type Kind = "settings" | "swap" | "fork" | "rewind" | "suspend" | "delete";
type Props = { live: Live; turnId?: string; undoId?: string };

const { ASK, ALLOW, DENY } = pb.PermissionPolicy_Action;

/** Held outside the rows that open them, which are dropped when they scroll away. */
export const dialog = observable<{ kind: Kind; turnId?: string; undoId?: string } | undefined>(undefined);
const close = () => dialog.set(undefined);

export function SessionDialogs({ live }: { live: Live }) {
  const open = dialog.useValue();
  useEffect(() => close, []);
  if (!open) return null;
  const Shown = {
    settings: EditSettings,
    swap: Swap,
    fork: Fork,
    rewind: Rewind,
    suspend: Suspend,
    delete: Delete,
  }[open.kind];
  return <Shown live={live} turnId={open.turnId} undoId={open.undoId} />;
}

function EditSettings({ live: { info, session } }: Props) {
  const action = info.permissionPolicy?.defaultAction || ASK;
  async function apply(form: FormData) {
    const [title, defaultAction] = [String(form.get("title")).trim(), Number(form.get("action"))];
    const { title: _, ...labels } = info.labels;
    const changes: Settings = { labels: title ? { ...labels, title } : labels };
    if (defaultAction !== action) changes.permissionPolicy = { defaultAction };
    await session.update(changes);
    refreshSessions();
  }
  return (
    <Dialog title="Settings" onClose={close} confirm={["Save", apply]}>
      <Field label="Title">
        <input name="title" defaultValue={info.labels.title} placeholder={info.id} />
      </Field>
      <Field label="Permissions, where no rule applies">
        <select name="action" defaultValue={action}>
          <option value={ASK}>Ask me</option>
          <option value={ALLOW}>Allow everything</option>
          <option value={DENY}>Deny everything</option>
        </select>
      </Field>
      <details>
        <summary>All that is in effect</summary>
        <Code text={toJsonString(pb.SessionSchema, info, { prettySpaces: 2 })} lines={200} />
      </details>
    </Dialog>
  );
}

function Swap({ live: { info, session } }: Props) {
  const { value: agents = [] } = useLoaded((signal) => all(client.agents({ signal })));
  const [choice, setChoice] = useState<AgentChoice>({
    agent: info.agent,
    endpoint: info.endpoint,
    model: info.model,
  });
  return (
    <Dialog title="Swap agent" onClose={close} confirm={["Swap", () => session.update(choice)]}>
      <p>A new agent keeps the workspace, and is handed the conversation as text.</p>
      <AgentFields agents={agents} value={choice} onChange={setChoice} />
    </Dialog>
  );
}

function Fork({ live: { info, session }, turnId }: Props) {
  async function fork(form: FormData) {
    const copy = await session.fork({ turnId, copyWorkspace: form.has("copy") });
    go("sessions", copy.id);
    await refreshSessions();
    const taken = new Set(sessions.get()?.map(titleOf));
    const titled = (n: number) => `Fork ${n > 1 ? `${n} ` : ""}of ${titleOf(info)}`.slice(0, 60);
    let number = 1;
    while (taken.has(titled(number))) number++;
    await copy.update({ labels: { ...copy.info.labels, title: titled(number) } });
    refreshSessions();
  }
  return (
    <Dialog title="Fork" onClose={close} confirm={["Fork", fork]}>
      <p>
        A new session gets the history and the agent’s memory up to the end of{" "}
        {turnId ? "this" : "the latest"} turn.
      </p>
      <label className="check">
        <input type="checkbox" name="copy" defaultChecked={!info.checkpointsOff} />
        Give it its own copy of the files
      </label>
    </Dialog>
  );
}

function Rewind({ live: { info, session, transcript }, turnId = "", undoId }: Props) {
  const [keepFiles, setKeepFiles] = useState(!!info.checkpointsOff);
  const [attempts, setAttempts] = useState(0);
  const { value: preview, error } = useLoaded(
    async (signal) => ({
      keepFiles,
      ...(await session.previewRewind({ turnId, undoId, keepFiles }, { signal })),
    }),
    `${keepFiles} ${attempts}`,
  );
  const conflicts = preview?.conflicts ?? [];
  // A refusal means that the files have changed since the preview.
  const rewind = (form: FormData) =>
    session.rewind({ turnId, undoId, keepFiles, force: form.has("force") }).catch((refusal) => {
      setAttempts(attempts + 1);
      throw refusal;
    });
  const verb = undoId ? "Undo" : "Rewind";
  return (
    <Dialog
      title={verb}
      wide
      blocked={preview?.keepFiles !== keepFiles}
      onClose={close}
      confirm={[verb, rewind]}
    >
      <p>
        {undoId
          ? "The agent gets back the memory that it had before that rewind."
          : `The agent forgets “${firstLine(transcript.turns.get(turnId)?.prompt ?? "")}” and all that came after it.`}{" "}
        {preview?.swapsAgent &&
          `The session goes back to ${preview.agentChoice?.agent} ${preview.agentChoice?.model}`
            .trim()
            .concat(". ")}
        You can undo this.
      </p>
      <label className="check">
        <input type="checkbox" checked={!keepFiles} onChange={() => setKeepFiles(!keepFiles)} />
        Take back the changes to the files, and keep other work
      </label>
      {(error || info.checkpointsOff) && <small>{error?.message ?? info.checkpointsOff}</small>}
      {preview && !keepFiles && <small>{plural(preview.fileChanges.length, "file")} would change.</small>}
      {preview && !keepFiles && <Diffs changes={preview.fileChanges} truncated={[]} />}
      {conflicts.length > 0 && (
        <>
          <p className="bad">Later work conflicts in:</p>
          <Code text={conflicts.join("\n")} />
          <label className="check">
            <input type="checkbox" name="force" />
            Override that work. Undoing this brings it back
          </label>
        </>
      )}
    </Dialog>
  );
}

function Suspend({ live: { session, transcript } }: Props) {
  const open = [...transcript.turns.values()].filter(({ state }) => state !== pb.Turn_State.ENDED);
  return (
    <Dialog
      title="Suspend this session?"
      danger={open.length > 0}
      onClose={close}
      confirm={["Suspend", () => session.suspend()]}
    >
      <p>The agent stops, with all that it has left running. The next prompt wakes it.</p>
      {open.length > 0 && (
        <>
          <p className="bad">This cancels {plural(open.length, "turn")}:</p>
          <Code text={open.map(({ prompt }) => firstLine(prompt)).join("\n")} />
        </>
      )}
    </Dialog>
  );
}

function Delete({ live: { info, session } }: Props) {
  async function erase() {
    await session.delete();
    go("new");
    refreshSessions();
  }
  return (
    <Dialog title="Delete this session?" danger onClose={close} confirm={["Delete", erase]}>
      <p>
        This erases the history of “{titleOf(info)}”, the sessions that it delegated to, and its workspace if
        Sandlot made it. A folder that you chose is left as it is.
      </p>
    </Dialog>
  );
}
