/** Typed functions as tools of a real agent. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, pb, tool } from "@sandlot/client";
import { z } from "zod";

let calls = 0;
const repeat = tool(
  "repeat",
  "",
  z.object({ word: z.string(), times: z.number().default(2) }),
  async (input) => {
    calls++;
    if (input.times < 0) throw new RangeError("times is negative");
    return { text: input.word.repeat(input.times) };
  },
);
let stalling: AbortSignal | undefined;
const stall = tool("stall", "", z.object({}), async (_, { signal }) => {
  stalling = signal;
  await Promise.all([once(signal, "abort"), session.cancel("stalled")]);
});
const session = await connect().createSession({
  agent: "claude",
  endpoint: "scripted",
  tools: [repeat, stall],
});

async function use(input: object, id?: string) {
  const run = await session.run(`TOOL mcp__sandlot__repeat ${JSON.stringify(input)}`, { id });
  return (await run.result()).outputText;
}

assert.match(await use({ word: "ab" }, "first"), /\{"text":"abab"\}/);
await use({ word: "ab" }, "first");
assert.equal(calls, 1, "taking a turn up again ran its tool again");

assert.match(await use({ word: "ab", times: -1 }), /RangeError: times is negative/);
await use({ word: "ab", times: 1_000_000 });
const failed = [];
for await (const request of session.toolRequests()) failed.push(request.isError);
assert.deepEqual(failed, [false, true, true]);

const stalled = await session.run("TOOL mcp__sandlot__stall {}", { id: "stalled" });
assert.equal((await stalled.result()).stopReason, pb.Turn_StopReason.CANCELLED);
assert(stalling?.aborted);
