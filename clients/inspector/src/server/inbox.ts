/** All that waits for an answer, kept current by the feed. */

import type { pb } from "@sandlot/client";
import { all, client } from "./connection";
import { observable } from "./observable";
import { refreshSessions } from "./sessions";
import { whileVisible } from "./visible";

const PAUSE_MS = 250; // between two loads, however busy the feed is
export const OLDEST = 300;

export const inbox = observable<pb.InboxEntry[] | undefined>(undefined);

export function followInbox(): void {
  whileVisible(async (signal) => {
    let cursor: bigint | undefined;
    // A refusal shows through the connection's status.
    try {
      for await (const batch of client.feed({ fromNow: true, signal })) {
        if (batch.cursor === cursor) continue;
        cursor = batch.cursor;
        refreshSessions();
        inbox.set(await all(client.inbox({ signal }), OLDEST));
        await new Promise((resume) => setTimeout(resume, PAUSE_MS));
      }
    } catch {}
  });
}
