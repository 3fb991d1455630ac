import { pb } from "@sandlot/client";

const Kind = pb.TurnError_Kind;
const REMEDIES: Partial<Record<pb.TurnError_Kind, string>> = {
  [Kind.AUTH]:
    "Give the server a valid key for this endpoint, or swap to another, and send the prompt again.",
  [Kind.RATE_LIMIT]: "Wait a while and send the prompt again, or swap to another model.",
  [Kind.CONTEXT_OVERFLOW]: "Compact the session from its menu, rewind, or start a new one.",
  [Kind.START_FAILED]:
    "Mend what the message names; `sandlot doctor` checks the server. Then send the prompt again.",
  [Kind.STORAGE]: "Free some space on the server, and send the prompt again.",
  [Kind.LIMIT]: "Raise the budget that is named, or go on with a smaller task.",
  [Kind.INVALID_OUTPUT]: "Loosen the schema, or say more about the value in the prompt.",
  [Kind.CHECK_FAILED]: "The work is kept. Read the check’s output, and tell the agent what to mend.",
};

export const remedyFor = ({ kind, retryable }: pb.TurnError) =>
  REMEDIES[kind] ??
  (retryable
    ? "Send the prompt again. What the turn has changed is kept, and the Changes tab shows it."
    : "The same prompt would likely fail again. Change it, rewind, or swap the agent.");
