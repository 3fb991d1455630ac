import type { pb, Session } from "@sandlot/client";
import { createContext, type ReactNode, useContext, useState } from "react";
import { Button } from "../parts/controls";
import { bytes } from "../parts/format";
import { useAction } from "../parts/hooks";

export const SessionContext = createContext<Session | undefined>(undefined);
export const useSession = () => useContext(SessionContext) as Session;

/** What the server would refuse is not offered. */
export const CanFork = createContext(false);

/** The message, and, if the server cut it short, a button that swaps it for the whole. */
export function useWhole<Cut extends pb.Item | pb.Turn | pb.PermissionRequest | pb.Question | pb.Rewind>(
  message: Cut,
): [Cut, ReactNode] {
  const session = useSession();
  const [loaded, setLoaded] = useState<[cut: Cut, whole: Cut]>();
  const [act, busy] = useAction();
  if (loaded?.[0] === message) return [loaded[1], null];
  const size = message.truncated.reduce((sum, cut) => sum + cut.sizeBytes, 0n);
  const load = () => act(async () => setLoaded([message, await session.whole(message)]));
  return [
    message,
    size > 0 && (
      <Button className="more warn" disabled={busy} onClick={load}>
        This is cut short. Load all {bytes(size)}
      </Button>
    ),
  ];
}
