/** Splits a turn into bars that follow one another, and so account for all of its time. */

import { durationMs } from "@bufbuild/protobuf/wkt";
import { pb } from "@sandlot/client";
import { firstLine, ms } from "../parts/format";

interface Doing {
  label: string;
  kind: "start" | "model" | "tool" | "failed" | "wait" | "retry" | "checkpoint";
}

export interface Bar {
  doing: Doing;
  startMs: number;
  /** Absent while it goes on. */
  endMs?: number;
  /** The events that it begins and ends with. */
  first: bigint;
  last: bigint;
}

const { RETRY, BACKOFF, PAUSED, RESUMED, CHECK } = pb.Notice_Kind;
const STARTING: Doing = { kind: "start", label: "Starting" };
const MODEL: Doing = { kind: "model", label: "The model" };
const PARKED: Doing = { kind: "wait", label: "Parked" };
const RETRYING: Doing = { kind: "retry", label: "Waits to retry" };
const CHECKPOINT: Doing = { kind: "checkpoint", label: "Checkpoint" };

/** `events` are the turn's own, from its start, without deltas. */
export function barsOf(turn: pb.Turn, events: pb.Event[]): Bar[] {
  const bars: Bar[] = [];
  const tools = new Map<string, Doing>();
  const asks = new Map<string, Doing>();
  let base = STARTING;
  let previousMs = 0;
  let sequence = events[0]?.sequence ?? 0n;
  // Changes that no event marks.
  const due: [atMs: number, doing: Doing][] = [];
  if (turn.promptTime) due.push([ms(turn.promptTime) ?? 0, MODEL]);
  if (turn.finishTime) due.push([ms(turn.finishTime) ?? 0, CHECKPOINT]);

  function settle(atMs: number) {
    const overriding = base === PARKED || base === CHECKPOINT ? base : undefined;
    const doing =
      (base !== CHECKPOINT && [...asks.values()][0]) || overriding || [...tools.values()].at(-1) || base;
    const latest = bars.at(-1);
    if (doing === latest?.doing) return;
    const startMs = Math.max(atMs, latest?.startMs ?? 0);
    if (latest) latest.endMs = startMs;
    bars.push({ doing, startMs, first: sequence, last: sequence });
  }

  settle(ms(turn.startTime) ?? 0);
  for (const { payload, time, sequence: next } of events) {
    const atMs = ms(time) ?? 0;
    due.sort(([a], [b]) => a - b);
    for (let change = due[0]; change && change[0] <= atMs; change = due[0]) {
      due.shift();
      if (base !== CHECKPOINT) base = change[1];
      settle(change[0]);
    }
    sequence = next;
    const latest = bars.at(-1) as Bar;
    latest.last = sequence;
    switch (payload.case) {
      case "itemStarted":
      case "itemUpdated":
      case "itemCompleted": {
        const { id, kind, status } = payload.value;
        if (kind.case !== "userMessage" && base !== CHECKPOINT && base !== PARKED) base = MODEL;
        if (kind.case !== "toolCall") break;
        const tool = tools.get(id) ?? { kind: "tool", label: "" };
        tool.label = firstLine(kind.value.command?.line || kind.value.title || kind.value.name);
        if (status === pb.Item_Status.FAILED) tool.kind = "failed";
        if (status === pb.Item_Status.IN_PROGRESS) tools.set(id, tool);
        else tools.delete(id);
        break;
      }
      case "permissionRequested":
        if (payload.value.state === pb.PermissionRequest_State.PENDING)
          asks.set(payload.value.id, { kind: "wait", label: "Waits for permission" });
        break;
      case "questionAsked":
        asks.set(payload.value.id, { kind: "wait", label: "Waits for an answer" });
        break;
      case "permissionResolved":
      case "questionResolved":
        asks.delete(payload.value.id);
        break;
      case "notice": {
        const { kind, detail } = payload.value;
        if (kind === PAUSED) base = PARKED;
        if (kind === RESUMED) base = STARTING;
        if (kind === RETRY || kind === BACKOFF) base = RETRYING;
        if (base === RETRYING && detail?.delay) due.push([atMs + durationMs(detail.delay), MODEL]);
        // Only its end is an event. It began after the agent's last one.
        if (kind === CHECK) {
          base = { kind: detail?.checkResult?.passed ? "tool" : "failed", label: "The check" };
          settle(previousMs);
          base = MODEL;
        }
      }
    }
    if (payload.case !== "turnEnded") settle(atMs);
    previousMs = atMs;
  }
  (bars.at(-1) as Bar).endMs = ms(turn.endTime);
  return bars.filter(({ startMs, endMs }) => endMs !== startMs);
}
