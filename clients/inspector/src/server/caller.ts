/** Who is signed in. What the server would refuse them is not offered. */

import { pb } from "@sandlot/client";
import { calls } from "./connection";
import { observable } from "./observable";

const { VIEWER, APPROVER, DEVELOPER, ADMIN } = pb.Key_Role;
// The least role, and whether a token for one session may.
const NEEDS = {
  browse: [VIEWER, false],
  answer: [APPROVER, true],
  prompt: [DEVELOPER, true],
  develop: [DEVELOPER, false],
  manage: [ADMIN, false],
} as const;

/** No view is drawn before it is known. */
export const caller = observable<pb.Caller | undefined>(undefined);
export const onlySession = () => caller.get()?.sessionId ?? "";

export function may(action: keyof typeof NEEDS): boolean {
  const [role, inOneSession] = NEEDS[action];
  return (caller.get()?.role ?? 0) >= role && (inOneSession || !onlySession());
}

export async function loadCaller(): Promise<void> {
  caller.set(await calls.unary(calls.projects.getCaller, {}));
}
