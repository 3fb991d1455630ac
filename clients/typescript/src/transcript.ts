/** What a session's events add up to. */

import { timestampMs } from "@bufbuild/protobuf/wkt";
import * as pb from "./gen/index.js";

type Content =
  | { case: "item"; value: pb.Item }
  | { case: "permissionRequest"; value: pb.PermissionRequest }
  | { case: "question"; value: pb.Question }
  | { case: "toolRequest"; value: pb.ToolRequest }
  | { case: "notice"; value: pb.Notice }
  | { case: "turnEnd"; value: pb.Turn }
  | { case: "rewind"; value: pb.Rewind }
  | { case: "push"; value: pb.Push };

/** One thing to show. It is replaced when it changes, never altered, so a view can compare by identity. */
export type Entry = Content & {
  /** Stable, and unique in the transcript. */
  key: string;
  turnId: string;
  /** The times of its first and its latest event, in milliseconds since 1970. */
  startMs: number;
  endMs: number;
};

/** Folds events, given in order. One that it has seen already is ignored. */
export class Transcript {
  /** In the order they began. */
  readonly entries: Entry[] = [];
  /** In the order they were accepted, with their usage so far. */
  readonly turns = new Map<string, pb.Turn>();
  /** The permission requests, questions and tool requests that wait for an answer, by key. */
  readonly pending = new Map<string, Entry>();
  /** The turns that a rewind took out of the agent's memory. */
  forgottenTurnIds: ReadonlySet<string> = new Set();
  session: pb.Session | undefined;
  /** The sequence of the last event: watch on with it as `after`. */
  cursor = 0n;
  readonly #places = new Map<string, number>();

  get items(): pb.Item[] {
    return this.entries.flatMap((entry) => (entry.case === "item" ? [entry.value] : []));
  }

  item(id: string): pb.Item | undefined {
    const entry = this.entries[this.#places.get(`item/${id}`) ?? -1];
    return entry?.case === "item" ? entry.value : undefined;
  }

  apply(event: pb.Event): void {
    if (event.sequence <= this.cursor) return;
    this.cursor = event.sequence;
    const { payload } = event;
    switch (payload.case) {
      case "sessionUpdated":
        this.session = { ...payload.value, ...unchanged(this.session, event.truncated) };
        break;
      case "turnQueued":
      case "turnStarted":
        this.turns.set(payload.value.id, payload.value);
        break;
      case "turnEnded":
        this.turns.set(payload.value.id, payload.value);
        this.#put(event, payload.value.id, { case: "turnEnd", value: payload.value });
        break;
      case "itemStarted":
      case "itemUpdated":
      case "itemCompleted":
        this.#put(event, payload.value.id, { case: "item", value: payload.value });
        break;
      case "itemDelta": {
        const item = this.item(payload.value.itemId);
        if (item) this.#put(event, item.id, { case: "item", value: extended(item, payload.value.text) });
        break;
      }
      case "permissionRequested":
      case "permissionResolved": {
        const { value } = payload;
        const open = value.state === pb.PermissionRequest_State.PENDING;
        this.#put(event, value.id, { case: "permissionRequest", value }, open);
        break;
      }
      case "questionAsked":
      case "questionResolved": {
        const { value } = payload;
        this.#put(event, value.id, { case: "question", value }, value.state === pb.Question_State.PENDING);
        break;
      }
      case "toolRequested":
      case "toolResolved": {
        const { value } = payload;
        this.#put(
          event,
          value.id,
          { case: "toolRequest", value },
          value.state === pb.ToolRequest_State.PENDING,
        );
        break;
      }
      case "usageUpdated": {
        const turn = this.turns.get(event.turnId);
        if (turn) this.turns.set(turn.id, { ...turn, usage: payload.value.turn ?? turn.usage });
        if (this.session) this.session = { ...this.session, usage: payload.value.session };
        break;
      }
      case "notice":
        this.#put(event, String(event.sequence), { case: "notice", value: payload.value });
        break;
      case "sessionPushed":
        this.#put(event, String(event.sequence), { case: "push", value: payload.value });
        break;
      case "sessionRewound":
        this.forgottenTurnIds = new Set(payload.value.forgottenTurnIds);
        this.#put(event, payload.value.id, { case: "rewind", value: payload.value });
    }
  }

  #put(event: pb.Event, id: string, content: Content, pending = false): void {
    const key = `${content.case}/${id}`;
    const place = this.#places.get(key) ?? this.entries.length;
    const endMs = event.time ? timestampMs(event.time) : 0;
    const { turnId, startMs } = this.entries[place] ?? { turnId: event.turnId, startMs: endMs };
    const entry = { key, turnId, startMs, endMs, ...content };
    this.#places.set(key, place);
    this.entries[place] = entry;
    if (pending) this.pending.set(key, entry);
    else this.pending.delete(key);
  }
}

/** A change of state leaves out the large settings. */
function unchanged(session: pb.Session | undefined, cuts: pb.Truncation[]): Partial<pb.Session> {
  const fields = pb.SessionSchema.fields.filter(({ name }) => cuts.some((cut) => cut.field === name));
  const names = new Set(fields.map((field) => field.localName));
  return Object.fromEntries(Object.entries(session ?? {}).filter(([name]) => names.has(name)));
}

function extended(item: pb.Item, more: string): pb.Item {
  const { kind } = item;
  switch (kind.case) {
    case "agentMessage":
      return { ...item, kind: { case: kind.case, value: { ...kind.value, text: kind.value.text + more } } };
    case "reasoning":
      return { ...item, kind: { case: kind.case, value: { ...kind.value, text: kind.value.text + more } } };
    case "toolCall":
      return {
        ...item,
        kind: { case: kind.case, value: { ...kind.value, output: kind.value.output + more } },
      };
    default:
      return item;
  }
}
