/** Lays a transcript out as a flat list, so that a sub-agent's work is drawn lazily too. */

import { type Entry, pb, type Transcript } from "@sandlot/client";

export interface Row {
  entry: Entry;
  depth: number;
  /** For a tool call, the latest request about it. */
  request?: pb.PermissionRequest;
}

export function layOut({ entries, pending }: Transcript): Row[] {
  const top: Entry[] = [];
  const children = new Map<string, Entry[]>();
  const requests = new Map<string, pb.PermissionRequest>();
  for (const entry of entries) {
    if (entry.case === "item") {
      (children.get(entry.value.parentItemId) ?? top).push(entry);
      if (entry.value.kind.case === "toolCall") children.set(entry.value.id, []);
    } else if (
      entry.case === "permissionRequest" &&
      entry.value.subject.case !== "plan" &&
      children.has(entry.value.itemId)
    ) {
      requests.set(entry.value.itemId, entry.value);
    } else if (entry.case !== "toolRequest" && !pending.has(entry.key)) {
      top.push(entry);
    }
  }
  const rows: Row[] = [];
  const add = (entry: Entry, depth: number) => {
    const id = entry.case === "item" ? entry.value.id : "";
    rows.push({ entry, depth, request: requests.get(id) });
    for (const child of children.get(id) ?? []) add(child, depth + 1);
  };
  for (const entry of top) add(entry, 0);
  return rows;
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
