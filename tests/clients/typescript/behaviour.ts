/** The thin layer, against a real server and the scripted ACP agent. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import * as sandlot from "@sandlot/client";
import { connect as connectWeb } from "@sandlot/client/web";

const { pb } = sandlot;
const client = sandlot.connect();
const create = (settings: sandlot.Settings = {}) => client.createSession({ agent: "fake", ...settings });

async function all<T>(source: AsyncIterable<T>): Promise<T[]> {
  const values = [];
  for await (const value of source) values.push(value);
  return values;
}

test("the same id runs nothing twice, and other content is refused", async () => {
  const session = await create({ id: "chosen" });
  assert.equal((await create({ id: "chosen" })).id, "chosen");
  for (const _ of [1, 2]) {
    assert.equal((await all((await session.run("SAY once", { id: "t" })).text())).join(""), "once");
  }
  assert.equal((await all(session.turns())).length, 1);
  await assert.rejects(session.run("SAY other", { id: "t" }), sandlot.AlreadyExists);
});

test("a compaction is a turn, whose output is the summary", async () => {
  const session = await create();
  await (await session.run("SAY long")).result();
  const turn = await (await session.compact("SAY short")).result();
  assert.deepEqual([turn.compact, turn.outputText], [true, "short"]);
});

test("errors are typed over both transports", async () => {
  const web = connectWeb({ address: process.env.HTTP_URL, token: process.env.SANDLOT_TOKEN });
  for (const each of [client, web]) {
    await assert.rejects(each.createSession({ agent: "claud" }), {
      name: "InvalidArgument",
      reason: "UNKNOWN_AGENT",
    });
    const session = await each.createSession({ agent: "fake" });
    await assert.rejects(all(session.watch({ after: 10_000 })), sandlot.OutOfRange);
  }
  await assert.rejects(sandlot.connect({ token: "wrong" }).agent("fake"), sandlot.Unauthenticated);
});

test("bad input is refused, not dropped", async () => {
  assert.throws(() => sandlot.connect({ address: "nowhere" }), { reason: "BAD_ADDRESS" });
  assert.throws(() => sandlot.connect({ token: "a\nb" }), { name: "Unauthenticated", reason: "BAD_TOKEN" });
  // @ts-expect-error
  await assert.rejects(create({ permissionPolicy: { default: 3 } }), { reason: "UNKNOWN_FIELD" });
  // @ts-expect-error
  assert.throws(() => client.sessions({ label: { team: "a" } }), { reason: "UNKNOWN_FIELD" });
  // @ts-expect-error
  await assert.rejects(create({ budget: { maxCost: 1 } }), { message: /Did you mean maxCostUsd/ });
  // @ts-expect-error
  assert.throws(() => sandlot.connect({ adress: "a:1" }), { message: /Did you mean address/ });
  const { calls } = client;
  // @ts-expect-error
  await assert.rejects(calls.unary(calls.sandboxes.deleteSandbox, { forse: true }), { reason: "UNKNOWN_FIELD" });
  // @ts-expect-error
  await assert.rejects(calls.download(calls.agents.getContent, { id: "a" }), { reason: "UNKNOWN_FIELD" });
  const mistyped: object[] = [
    { mode: "PLAN" },
    { sandbox: "bubblewrap" },
    { permissionPolicy: { rules: { action: pb.PermissionPolicy_Action.DENY, command: "rm *" } } },
    { mcpServers: [{ name: "files", command: "ls" }] },
    { secrets: { KEY: undefined } },
    { env: new Map([["A", "1"]]) },
    { includeRaw: "false" },
    { budget: { maxTokens: 1.5 } },
  ];
  for (const settings of mistyped) await assert.rejects(create(settings), { reason: "BAD_FIELD" });
});

test("nothing is exported by accident", () => {
  const isError = (value: object) => "prototype" in value && value.prototype instanceof sandlot.SandlotError;
  const names = Object.entries(sandlot).flatMap(([name, value]) => (isError(value) ? [] : [name]));
  assert.deepEqual(names, ["Client", "Run", "SandlotError", "Session", "Transcript", "connect", "pb", "tool"]);
});

test("a run that is taken up calls back only for what still waits", async () => {
  const [session, prompt] = [await create(), "PERMIT echo one\nASK\nPERMIT echo two"];
  const first = await session.run(prompt, { onPermission: () => true, onQuestion: () => ["red"] });
  for await (const { payload } of first) {
    if (payload.case === "permissionRequested" && payload.value.title.includes("two")) break;
  }
  const asked: string[] = [];
  const again = await session.run(prompt, {
    id: first.id,
    onPermission: ({ title }) => asked.push(title) > 0,
    onQuestion: () => assert.fail("it was answered"),
  });
  await again.result();
  assert.match(asked.join("\n"), /^.*echo two.*$/);
});

test("a signal ends the wait and not the turn", async () => {
  const session = await create();
  const stop = new AbortController();
  const run = await session.run("SAY a\nHANG", { signal: stop.signal });
  await run.text().next();
  const waiting = run.result();
  stop.abort(new Error("enough"));
  await assert.rejects(waiting, { message: "enough" });
  assert.equal((await session.turn(run.id)).state, pb.Turn_State.RUNNING);
  await run.cancel();
  const again = await session.run("SAY a\nHANG", { id: run.id });
  assert.equal((await again.result()).stopReason, pb.Turn_StopReason.CANCELLED);
});

test("closing ends a watch", async () => {
  const own = sandlot.connect();
  const watch = (await own.createSession({ agent: "fake" })).watch();
  await watch.next();
  own.close();
  await assert.rejects(all(watch), { reason: "CLIENT_CLOSED" });
});

test("a silent server is tried again, and then reported", async () => {
  let attempts = 0;
  const mute = createServer(() => attempts++).listen(0, "127.0.0.1");
  await once(mute, "listening");
  const address = `http://127.0.0.1:${(mute.address() as AddressInfo).port}`;
  const { calls } = connectWeb({ address, silenceMs: 50, retryForMs: 60_000 });
  const stop = new AbortController();
  const onConnection = (lost?: Error) => attempts > 1 && stop.abort(lost);
  const watch = new sandlot.Session(calls, (await create()).info).watch({
    onConnection,
    signal: stop.signal,
  });
  await assert.rejects(all(watch), { name: "Unavailable", message: /no heartbeats/ });
  mute.close().closeAllConnections();
  await assert.rejects(connectWeb({ address, retryForMs: 100 }).agent("fake"), { reason: "UNREACHABLE" });
});

test("callbacks deny and answer", async () => {
  const session = await create();
  const run = await session.run("PERMIT true\nASK", {
    onPermission: () => false,
    onQuestion: () => ["BLUE"],
  });
  assert.match((await all(run.text())).join(""), /denied.*blue/s);
});

test("a transcript agrees with the server's, at its end and half way", async () => {
  const session = await create();
  const run = await session.run("THINK hm\nTODO\nAGENT SAY inner\nFLOOD 50\nPERMIT true");
  const transcript = new sandlot.Transcript();
  for await (const event of run) {
    transcript.apply(event);
    transcript.apply(event);
    if (event.payload.case === "permissionRequested") {
      assert.equal(transcript.pending.size, 1);
      assert.deepEqual(transcript.items, await all(session.items()));
      await session.approve(event.payload.value.id);
    }
  }
  assert.equal(transcript.pending.size, 0);
  assert.deepEqual(transcript.items, await all(session.items()));
});

test("what was cut short comes back whole", async () => {
  const session = await create();
  assert.equal((await (await session.run("BIG 1500000")).result()).outputText.length, 1_500_000);
  const cut = (await all(session.events({ skipDeltas: true }))).find(
    ({ payload }) => payload.case === "itemCompleted" && payload.value.truncated.length,
  );
  const { payload } = await session.whole(cut ?? assert.fail("nothing was cut"));
  assert(payload.case === "itemCompleted" && payload.value.kind.case === "agentMessage");
  assert.equal(payload.value.kind.value.text.length, 1_500_000);
});

test("update, export and delete", async () => {
  const session = await create({ labels: { team: "a" } });
  await (await session.run("SAY kept")).result();
  assert.equal((await all(client.sessions({ labels: { team: "a" } }))).length, 1);
  assert.deepEqual(await all(client.sessions({ parentSessionId: session.id })), []);
  assert.deepEqual((await session.update({ labels: {} })).labels, {});
  await session.update({ budget: { maxTokens: 5n } });
  const { budget } = await session.update({ budget: { maxToolCalls: 2n } });
  assert.deepEqual([budget?.maxTokens, budget?.maxToolCalls], [5n, 2n]);
  assert.match(await (await session.export(pb.ExportSessionRequest_Format.MARKDOWN)).text(), /kept/);
  await session.delete();
  await assert.rejects(session.refresh(), sandlot.NotFound);
});
