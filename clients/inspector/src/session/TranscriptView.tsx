import { pb } from "@sandlot/client";
import {
  CircleHelp,
  FileDiff,
  GitBranch,
  GitFork,
  History,
  Info,
  Pause,
  Play,
  Shield,
  TriangleAlert,
} from "lucide-react";
import { memo, useContext, useMemo } from "react";
import { Code } from "../parts/Code";
import { Button, Empty } from "../parts/controls";
import { Diffs } from "../parts/Diff";
import { ms, plural, prettyJson, span, usageParts, words } from "../parts/format";
import { useNow } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import { Markdown } from "../parts/Markdown";
import { may } from "../server/caller";
import type { Live } from "../server/live";
import { CanFork, useWhole } from "./context";
import { Fold, ItemView } from "./ItemView";
import { remedyFor } from "./remedies";
import { layOut, type Row, verdict } from "./rows";
import { dialog } from "./SessionDialogs";

const { INFO, INSTALL, HANDOVER, ROUTE, SETUP, PAUSED, RESUMED } = pb.Notice_Kind;

export function TranscriptView({ live }: { live: Live }) {
  const { transcript, info } = live;
  const rows = useMemo(() => [...layOut(live.transcript), undefined], [live]);
  if (rows.length === 1 && !info.error && !transcript.turns.size) {
    return (
      <Empty title="Nothing has been said yet">
        {info.endpoint === "scripted" && (
          <p>
            The scripted model follows lines such as <code>SAY hello</code>, <code>RUN ls</code> and{" "}
            <code>ASK</code>.
          </p>
        )}
      </Empty>
    );
  }
  return (
    <LongList label="Transcript" className="transcript" rows={rows} follow>
      {(row) =>
        row ? (
          <RowView
            key={row.entry.key}
            {...row}
            forgotten={transcript.forgottenTurnIds.has(row.entry.turnId)}
          />
        ) : (
          <Activity key="activity" live={live} />
        )
      }
    </LongList>
  );
}

function Activity({ live: { info, transcript } }: { live: Live }) {
  const turns = [...transcript.turns.values()];
  const turn = turns.find(({ state }) => state !== pb.Turn_State.ENDED);
  const now = useNow(!!turn);
  const starting = info.state === pb.Session_State.STARTING;
  const told = turns.at(-1)?.error?.message === info.error?.message;
  return (
    <div className="row activity">
      {info.error && !told && <Failure error={info.error} />}
      {(turn || starting) && !transcript.pending.size && (
        <small className="actions">
          <span className="dot running" />
          {starting || !turn
            ? "Starting the agent"
            : `Working for ${span(now - (ms(turn.startTime) ?? now))}`}
        </small>
      )}
    </div>
  );
}

const RowView = memo(({ depth, forgotten, ...row }: Row & { forgotten: boolean }) => (
  <div
    className={`row ${depth ? "nested" : ""} ${forgotten ? "forgotten" : ""}`}
    style={{ "--depth": Math.min(depth, 4) } as object}
  >
    {content(row, forgotten)}
  </div>
));

function content(
  { entry, request, asking, waitedMs, steers, repeats }: Omit<Row, "depth">,
  forgotten: boolean,
) {
  switch (entry.case) {
    case "item":
      return (
        <ItemView
          cut={entry.value}
          request={request}
          asking={asking}
          steers={steers}
          lengthMs={entry.endMs - entry.startMs - waitedMs}
        />
      );
    case "turnEnd":
      return entry.value.startTime ? (
        <TurnEnd cut={entry.value} forgotten={forgotten} />
      ) : (
        <div className="user removed">
          <small>Removed from the queue. It never ran</small>
          <Code text={entry.value.prompt} lines={30} prose />
        </div>
      );
    case "push":
      return (
        <p className="note">
          <GitBranch /> {entry.value.pushedBy} pushed {plural(entry.value.commits, "commit")} to{" "}
          {entry.value.branch}, up to {entry.value.commit.slice(0, 12)}.
        </p>
      );
    case "rewind":
      return <Rewound cut={entry.value} />;
    case "notice": {
      if (entry.value.kind === PAUSED || entry.value.kind === RESUMED) {
        const parks = entry.value.kind === PAUSED;
        return (
          <p className="note">
            {parks ? <Pause /> : <Play />} <strong>{parks ? "Parked" : "Resumed"}</strong>{" "}
            {entry.value.message}
          </p>
        );
      }
      const check = entry.value.detail?.checkResult;
      const calm = [INFO, INSTALL, HANDOVER, ROUTE, SETUP].includes(entry.value.kind) || check?.passed;
      return (
        <>
          <p className={calm ? "note" : "note warn"}>
            {calm ? <Info /> : <TriangleAlert />} {entry.value.message}
          </p>
          {check?.output && <Code text={check.output} />}
        </>
      );
    }
    case "permissionRequest": {
      const { subject, title } = entry.value;
      return (
        <Fold
          id={entry.key}
          icon={Shield}
          title={title}
          aside={verdict(entry.value)}
          open={subject.case === "plan" && !repeats}
        >
          {subject.case === "plan" ? (
            <Markdown text={subject.value} />
          ) : subject.value?.fileChanges.length ? (
            <Diffs changes={subject.value.fileChanges} truncated={entry.value.truncated} />
          ) : (
            <Code text={subject.value?.command?.line || prettyJson(subject.value?.inputJson ?? "")} />
          )}
        </Fold>
      );
    }
    case "question":
      return entry.value.parts.map((part, at) => {
        const { choices = [], text = "" } = entry.value.answers[at] ?? {};
        return (
          <p key={at} className="note">
            <CircleHelp /> {part.text}
            <strong>
              {[...choices, text].filter(Boolean).join(", ") || words(pb.Question_State[entry.value.state])}
            </strong>
          </p>
        );
      });
  }
}

function Failure({ error }: { error: pb.TurnError }) {
  return (
    <div className="failure">
      <strong>{words(pb.TurnError_Kind[error.kind])}</strong>
      <p>{error.message}</p>
      <p className="remedy">{remedyFor(error)}</p>
      {error.stderrTail && <Code text={error.stderrTail} />}
    </div>
  );
}

function Changes({ id, of: { fileChanges: changes, truncated } }: { id: string; of: pb.Turn | pb.Rewind }) {
  if (!changes.length) return null;
  const over = truncated.some(({ field }) => field === "file_changes") ? "Over " : "";
  return (
    <Fold id={id} icon={FileDiff} title={`${over}${plural(changes.length, "file")} changed`}>
      <Diffs changes={changes} truncated={truncated} />
    </Fold>
  );
}

function TurnEnd({ cut, forgotten }: { cut: pb.Turn; forgotten: boolean }) {
  const [turn, loadWhole] = useWhole(cut);
  const canFork = useContext(CanFork);
  const started = ms(turn.startTime);
  const facts = [
    started && span((ms(turn.endTime) ?? 0) - started),
    ...usageParts(turn.usage),
    forgotten && "rewound",
  ];
  const completed = turn.stopReason === pb.Turn_StopReason.COMPLETED;
  return (
    <>
      {turn.error && <Failure error={turn.error} />}
      {turn.outputJson && <Code text={prettyJson(turn.outputJson)} />}
      <Changes id={`changes/${turn.id}`} of={turn} />
      {cut.truncated.some(({ field }) => /^(file_changes|output_json)/.test(field)) && loadWhole}
      <div className="turn-end">
        <small>
          <span className={completed ? "" : "bad"}>{words(pb.Turn_StopReason[turn.stopReason])}</span>
          {facts.map((fact) => fact && ` · ${fact}`)}
        </small>
        {!forgotten && may("develop") && (
          <>
            {canFork && (
              <Button
                className="quiet"
                icon={GitFork}
                title="Fork after this turn"
                onClick={() => dialog.set({ kind: "fork", turnId: turn.id })}
              >
                Fork
              </Button>
            )}
            <Button
              className="quiet"
              icon={History}
              title="Go back to before this turn"
              onClick={() => dialog.set({ kind: "rewind", turnId: turn.id })}
            >
              Rewind
            </Button>
          </>
        )}
      </div>
    </>
  );
}

function Rewound({ cut }: { cut: pb.Rewind }) {
  const [rewind, loadWhole] = useWhole(cut);
  return (
    <>
      <div className="note">
        <History />{" "}
        {rewind.undoId ? "A rewind was undone." : "Rewound. The agent has no memory of the hatched turns."}
        {may("develop") && (
          <Button className="quiet" onClick={() => dialog.set({ kind: "rewind", undoId: rewind.id })}>
            Undo
          </Button>
        )}
      </div>
      <Changes id={`rewind/${rewind.id}`} of={rewind} />
      {loadWhole}
    </>
  );
}
