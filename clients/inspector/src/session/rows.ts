/** Lays a transcript out as a flat list, so that a sub-agent's work is drawn lazily too. */

import { type Entry, pb, type Transcript } from "@sandlot/client";

export interface Row {
  entry: Entry;
  depth: number;
  /** For a tool call, the latest request for permission to make it. */
  request?: pb.PermissionRequest;
  /** For a tool call, whether it waits on a person. */
  asking: boolean;
  /** For a tool call, how long it waited on a person. */
  waitedMs: number;
  /** For a user's message, whether it was added to a turn that ran. */
  steers: boolean;
  /** For a plan, whether the message before it says the same. */
  repeats: boolean;
}

export function layOut({ entries, pending }: Transcript): Row[] {
  const top: Entry[] = [];
  const children = new Map<string, Entry[]>();
  const requests = new Map<string, pb.PermissionRequest>();
  const asking = new Set<string>();
  const waits = new Map<string, number>();
  const prompts = new Map<string, string>(); // by turn, its first message
  for (const entry of entries) {
    if (entry.case === "item") {
      if (entry.value.kind.case === "userMessage" && !prompts.has(entry.turnId))
        prompts.set(entry.turnId, entry.value.id);
      (children.get(entry.value.parentItemId) ?? top).push(entry);
      if (entry.value.kind.case === "toolCall") children.set(entry.value.id, []);
    } else if (entry.case === "permissionRequest" || entry.case === "question") {
      const { itemId, childSessionId } = entry.value;
      const aboutCall = entry.case === "permissionRequest" && entry.value.subject.case !== "plan";
      if (!childSessionId) waits.set(itemId, (waits.get(itemId) ?? 0) + entry.endMs - entry.startMs);
      if (pending.has(entry.key)) asking.add(itemId);
      // A child asks about its own calls, not about the task that they are copied to.
      else if (childSessionId) (children.get(itemId) ?? top).push(entry);
      else if (aboutCall && children.has(itemId)) requests.set(itemId, entry.value);
      else top.push(entry);
    } else if (entry.case !== "toolRequest") {
      top.push(entry);
    }
  }
  const rows: Row[] = [];
  const add = (entry: Entry, depth: number) => {
    const id = entry.case === "item" ? entry.value.id : "";
    const repeats = repeatsMessage(entry, rows.at(-1)?.entry);
    const steers = !depth && prompts.get(entry.turnId) !== id;
    const waitedMs = waits.get(id) ?? 0;
    rows.push({ entry, depth, request: requests.get(id), asking: asking.has(id), waitedMs, steers, repeats });
    for (const child of children.get(id) ?? []) add(child, depth + 1);
  };
  for (const entry of top) add(entry, 0);
  return rows;
}

function repeatsMessage(entry: Entry, before: Entry | undefined): boolean {
  if (entry.case !== "permissionRequest" || before?.case !== "item") return false;
  const { kind } = before.value;
  return kind.case === "agentMessage" && kind.value.text === entry.value.subject.value;
}

export function verdict({ state, decision, decider, decidedBy, message }: pb.PermissionRequest): string {
  const { ALLOW_ONCE, ALLOW_FOR_SESSION } = pb.PermissionRequest_Decision;
  if (state === pb.PermissionRequest_State.CANCELLED) return "Never answered";
  if (state === pb.PermissionRequest_State.EXPIRED) return "Denied: nobody answered in time";
  const what =
    decision === ALLOW_ONCE
      ? "Allowed"
      : decision === ALLOW_FOR_SESSION
        ? "Allowed for the session"
        : "Denied";
  const who =
    decidedBy || (decider === pb.PermissionRequest_Decider.GRANT ? "an earlier decision" : "the policy");
  return `${what} by ${who}${message && `: ${message}`}`;
}
