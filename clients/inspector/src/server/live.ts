/** One session's events, followed and folded. */

import { type pb, type Session, Transcript } from "@sandlot/client";
import { useEffect, useState } from "react";
import { client } from "./connection";
import { refreshSessions } from "./sessions";
import { whileVisible } from "./visible";

const REDRAW_MS = 40;

/** A new object at each redraw. `transcript` and `events` grow in place. */
export interface Live {
  session: Session;
  info: pb.Session;
  transcript: Transcript;
  events: pb.Event[];
}

export function useLive(id: string): { live?: Live; progress?: number; error?: Error } {
  const [state, setState] = useState<ReturnType<typeof useLive>>({});

  useEffect(() => {
    const transcript = new Transcript();
    const events: pb.Event[] = [];
    let session: Session | undefined;
    let timer: number | undefined;
    let shownState: pb.Session_State | undefined;
    let caughtUp = false;

    function redraw() {
      timer = undefined;
      if (!session) return;
      // History is not played as a film, and requests that were answered long ago do not flash by.
      caughtUp ||= transcript.cursor >= session.info.lastSequence;
      if (!caughtUp)
        return setState({ progress: Number(transcript.cursor) / Number(session.info.lastSequence) });
      const info = transcript.session ?? session.info;
      setState({ live: { session, info, transcript, events } });
      if (info.state !== shownState) refreshSessions();
      shownState = info.state;
    }

    async function follow(signal: AbortSignal) {
      try {
        session ??= await client.session(id, { signal });
        for await (const event of session.watch({ after: transcript.cursor, signal })) {
          transcript.apply(event);
          events.push(event);
          timer ??= setTimeout(redraw, REDRAW_MS);
        }
      } catch (error) {
        if (signal.aborted) return;
        clearTimeout(timer);
        setState({ error: error as Error });
      }
    }

    const stop = whileVisible(follow);
    return () => {
      stop();
      clearTimeout(timer);
    };
  }, [id]);

  return state;
}
