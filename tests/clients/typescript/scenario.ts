/** Create, prompt, approve, and finish while the test cuts the connection. */

import assert from "node:assert/strict";
import { pb, Transcript } from "@sandlot/client";

const [entry, agent, cwd, prompt] = process.argv.slice(2);
const { connect } = entry === "web" ? await import("@sandlot/client/web") : await import("@sandlot/client");
const client = connect({ address: process.env.SANDLOT_ADDRESS, token: process.env.SANDLOT_TOKEN });

const session = await client.createSession({ agent, endpoint: "scripted", cwd });
const run = await session.run(prompt, { onPermission: () => true });

const transcript = new Transcript();
const seen: bigint[] = [];
for await (const event of run) {
  transcript.apply(event);
  seen.push(event.sequence);
}

assert.equal((await run.result()).stopReason, pb.Turn_StopReason.COMPLETED);
const said = transcript.items.flatMap(({ kind }) => (kind.case === "agentMessage" ? [kind.value.text] : []));
assert.deepEqual(said, ["Before.", "After."]);
const stored: bigint[] = [];
for await (const event of session.events({ turnId: run.id })) stored.push(event.sequence);
assert.deepEqual(seen, stored);
