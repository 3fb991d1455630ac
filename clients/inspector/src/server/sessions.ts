/** The list of sessions. The feed prompts a refresh, but lacks new sessions and titles, so it is polled too. */

import { NotFound, PermissionDenied, pb } from "@sandlot/client";
import { onlySession } from "./caller";
import { all, client } from "./connection";
import { observable } from "./observable";

const POLL_MS = 5000;
export const NEWEST = 300;

export const sessions = observable<pb.Session[] | undefined>(undefined);

let asked = 0;

export async function refreshSessions(): Promise<void> {
  const mine = ++asked;
  try {
    const only = onlySession();
    const found = only ? [(await client.session(only)).info] : await all(client.sessions(), NEWEST);
    if (found.length === NEWEST) {
      // However old a session is, it is listed while it waits on a person.
      const known = new Set(found.map((session) => session.id));
      const waiting = await all(client.sessions({ state: pb.Session_State.WAITING }), NEWEST);
      found.push(...waiting.filter((session) => !known.has(session.id)));
    }
    if (mine === asked) sessions.set(found);
  } catch (error) {
    if (error instanceof NotFound || error instanceof PermissionDenied) sessions.set([]);
  }
}

export async function pollSessions(): Promise<void> {
  await refreshSessions();
  setTimeout(pollSessions, POLL_MS);
}

export const titleOf = ({ labels, parentSessionId, profile, id }: pb.Session) =>
  labels.title || (parentSessionId && profile ? `Task for ${profile}` : id);

const hasFailed = ({ error, lastStopReason, state }: pb.Session) =>
  !!error ||
  (lastStopReason >= pb.Turn_StopReason.FAILED &&
    [pb.Session_State.IDLE, pb.Session_State.SUSPENDED].includes(state));

export const stateOf = (session: pb.Session) =>
  hasFailed(session) ? "FAILED" : pb.Session_State[session.state];
