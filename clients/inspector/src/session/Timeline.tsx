import { durationMs } from "@bufbuild/protobuf/wkt";
import { pb } from "@sandlot/client";
import { useMemo } from "react";
import { Empty } from "../parts/controls";
import { clock, count, dollars, firstLine, ms, span, usageParts, words } from "../parts/format";
import { useNow } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import { href } from "../route";
import type { Live } from "../server/live";
import { type Bar, barsOf } from "./bars";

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
            const state =
              turn.endTime && !turn.startTime
                ? "REMOVED"
                : turn.stopReason
                  ? pb.Turn_StopReason[turn.stopReason]
                  : pb.Turn_State[turn.state];
            return (
              <div key={turn.id} className="turn">
                <strong className="clip">
                  {number}. {firstLine(turn.prompt)}
                </strong>
                <small>
                  {[words(state), clock(start), span(length), ...usageParts(turn.usage)].join(" · ")}
                </small>
                <small>
                  {live.transcript.forgottenTurnIds.has(turn.id) && <span className="tag warn">Rewound</span>}
                </small>
              </div>
            );
          }
          const end = bar.endMs ?? now;
          const share = (timeMs: number) => 100 * Math.min(1, Math.max(0, (timeMs - start) / length));
          const left = share(bar.startMs);
          return (
            <a
              key={`${turn.id} ${bar.startMs}`}
              className="step"
              href={href("sessions", live.info.id, "events", `${bar.first}-${bar.last}`)}
            >
              <span className="clip" title={bar.doing.label}>
                {bar.doing.label}
              </span>
              <span className="track">
                <span
                  className={`bar ${bar.doing.kind}`}
                  style={{ left: `${left}%`, width: `${share(end) - left}%` }}
                />
              </span>
              <small>{span(end - bar.startMs)}</small>
            </a>
          );
        }}
      </LongList>
    </>
  );
}

/** The latest turn first. */
function rowsOf({ transcript, events }: Live): Row[] {
  const told = events.filter(({ payload }) => payload.case !== "itemDelta" && payload.case !== "turnQueued");
  const byTurn = Map.groupBy(told, (event) => event.turnId);
  return [...transcript.turns.values()]
    .map((turn, at): Row[] => {
      const bars = turn.startTime ? barsOf(turn, byTurn.get(turn.id) ?? []) : [];
      return [undefined, ...bars].map((bar) => ({ turn, number: at + 1, bar }));
    })
    .reverse()
    .flat();
}
