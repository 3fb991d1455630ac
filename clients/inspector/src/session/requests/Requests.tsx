/** What waits on a person, one thing at a time, under every tab. */

import { href, route } from "../../route";
import type { Live } from "../../server/live";
import { PermissionCard } from "./PermissionCard";
import { QuestionCard } from "./QuestionCard";

export function Requests({ live: { transcript } }: { live: Live }) {
  const keys = route.useValue()[2] !== "terminal"; // those that were meant for it must answer nothing
  const pending = [...transcript.pending.values()];
  const [first, ...others] = pending.filter((entry) => entry.case !== "toolRequest");
  if (first?.case === "question" || first?.case === "permissionRequest") {
    const { itemId, childSessionId } = first.value;
    const from = childSessionId ? (
      <a href={href("sessions", childSessionId)}>From a child session</a>
    ) : (
      transcript.item(itemId)?.parentItemId && "From a sub-agent"
    );
    const note = (
      <>
        {from}
        {others.length > 0 && `${from ? " · " : ""}${others.length} more after this`}
      </>
    );
    return first.case === "question" ? (
      <QuestionCard key={first.key} asked={first.value} note={note} keys={keys} />
    ) : (
      <PermissionCard key={first.key} asked={first.value} note={note} keys={keys} />
    );
  }
  if (pending[0]?.case !== "toolRequest") return null;
  return (
    <div className="queued">
      Waiting for the program that runs the tool <code>{pending[0].value.name}</code>
    </div>
  );
}
