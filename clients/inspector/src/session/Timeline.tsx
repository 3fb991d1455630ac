import { durationMs } from "@bufbuild/protobuf/wkt";
import { type Entry, pb } from "@sandlot/client";
import { useMemo } from "react";
import { Empty } from "../parts/controls";
import { clock, count, dollars, firstLine, ms, span, usageParts, words } from "../parts/format";
import { useNow } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import type { Live } from "../server/live";

interface Bar {
  key: string;
  label: string;
  kind: "model" | "tool" | "wait" | "failed";
  startMs: number;
  /** Absent while it goes on. */
  endMs?: number;
}
type Row = { turn: pb.Turn; number: number; bar?: Bar };

export function Timeline({ live }: { live: Live }) {
  const rows = useMemo(() => rowsOf(live), [live]);
  const now = useNow(rows.some(({ turn }) => !turn.endTime));
  const { usage } = live.info;
  if (!rows.length) return <Empty title="No turns yet" />;
  const totals = {
    Turns: live.transcript.turns.size,
    "Working time": usage?.workingTime ? span(durationMs(usage.workingTime)) : "–",
    "Tool calls": count(usage?.toolCalls),
    "Tokens in": count(usage?.inputTokens),
    Cached: count(usage?.cachedInputTokens),
    "Tokens out": count(usage?.outputTokens),
    Cost: dollars(usage?.costUsd),
  };
  return (
    <>
      <dl className="totals">
        {Object.entries(totals).map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
      <LongList label="Timeline" className="timeline" rows={rows}>
        {({ turn, number, bar }) => {
          const start = ms(turn.startTime) ?? ms(turn.endTime) ?? now;
          const length = Math.max(1, (ms(turn.endTime) ?? now) - start);
          if (!bar) {
            const state = turn.stopReason ? pb.Turn_StopReason[turn.stopReason] : pb.Turn_State[turn.state];
            return (
              <div key={turn.id} className="turn">
                <strong className="clip">
                  {number}. {firstLine(turn.prompt)}
                </strong>
                <small>
                  {[words(state), clock(start), span(length), ...usageParts(turn.usage)].join(" · ")}
                </small>
              </div>
            );
          }
          const end = bar.endMs ?? now;
          const share = (timeMs: number) => 100 * Math.min(1, Math.max(0, (timeMs - start) / length));
          const left = share(bar.startMs);
          return (
            <div key={bar.key} className="step">
              <span className="clip" title={bar.label}>
                {bar.label}
              </span>
              <span className="track">
                <span
                  className={`bar ${bar.kind}`}
                  style={{ left: `${left}%`, width: `${share(end) - left}%` }}
                />
              </span>
              <small>{span(end - bar.startMs)}</small>
            </div>
          );
        }}
      </LongList>
    </>
  );
}

/** The latest turn first. */
function rowsOf({ transcript }: Live): Row[] {
  const turns = [...transcript.turns.values()].map((turn, at): Row[] => [{ turn, number: at + 1 }]);
  const byId = new Map(turns.map((rows) => [rows[0]?.turn.id, rows]));
  for (const entry of transcript.entries) {
    const [rows, bar] = [byId.get(entry.turnId), barOf(entry, transcript.pending.has(entry.key))];
    if (rows?.[0] && bar) rows.push({ ...rows[0], bar });
  }
  return turns.reverse().flat();
}

function barOf(entry: Entry, pending: boolean): Bar | undefined {
  const { key, startMs } = entry;
  if (entry.case === "item") {
    const { kind, status, parentItemId } = entry.value;
    const endMs = status <= pb.Item_Status.DETACHED ? undefined : entry.endMs;
    const bar = (label: string, kind: Bar["kind"]) => ({
      key,
      startMs,
      endMs,
      kind,
      label: parentItemId ? `↳ ${label}` : label,
    });
    if (kind.case === "agentMessage") return bar(`Says: ${firstLine(kind.value.text)}`, "model");
    if (kind.case === "reasoning") return bar("Thinks", "model");
    if (kind.case !== "toolCall") return undefined;
    const { command, title, name } = kind.value;
    return bar(
      firstLine(command?.line || title || name),
      status > pb.Item_Status.COMPLETED ? "failed" : "tool",
    );
  }
  const endMs = pending ? undefined : entry.endMs;
  if (entry.case === "question") return { key, startMs, endMs, kind: "wait", label: "Waits for an answer" };
  if (entry.case !== "permissionRequest" || (!pending && entry.endMs - startMs < 50)) return undefined;
  return { key, startMs, endMs, kind: "wait", label: "Waits for permission" };
}
