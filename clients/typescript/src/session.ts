/** The calls about one session. */

import type { Abortable, Calls, Watching } from "./calls.js";
import { NotFound } from "./errors.js";
import * as pb from "./gen/index.js";
import { type Answerable, answers, checkOptions, type Fields, fieldPaths, newId } from "./inputs.js";
import { Run, type RunOptions } from "./run.js";
import type { Tool } from "./tools.js";
import { type Cuttable, owners, restore } from "./truncation.js";

const PUSH_MS = 3_600_000;

/** The fields of a `pb.Session`, with functions for `tools`. */
export type Settings = Omit<Fields<typeof pb.SessionSchema>, "tools"> & { tools?: Tool[] };
export type TurnOptions = Omit<Fields<typeof pb.TurnSchema>, "prompt"> & RunOptions;
export interface EventFilter {
  /** Start after this sequence. */
  after?: bigint | number;
  turnId?: string;
  skipDeltas?: boolean;
}
type TurnRange = { fromTurnId?: string; toTurnId?: string };
type Listing = Abortable & { pending?: boolean };

const Decision = pb.PermissionRequest_Decision;

export function sessionFields({ tools, ...fields }: Settings): Fields<typeof pb.SessionSchema> {
  return { ...fields, tools: tools?.map((tool) => tool.declaration) };
}

interface Deciding extends Abortable {
  /** For whom you answer. It is logged beside your own name. */
  onBehalfOf?: string;
}

/** A handle on a session that the server holds. `info` is the session as this handle last heard of it. */
export class Session {
  readonly id: string;
  readonly #calls: Calls;
  readonly #stub: Calls["agents"];

  constructor(
    calls: Calls,
    public info: pb.Session,
    public tools: Tool[] = [],
  ) {
    this.id = info.id;
    this.#calls = calls;
    this.#stub = calls.agents;
  }

  /** Starts a turn, and resolves once the server has accepted it. The same `id` takes the same turn up. */
  async run(prompt: string, options: TurnOptions = {}): Promise<Run> {
    const { onPermission, onQuestion, signal, ...fields } = options;
    const request = { sessionId: this.id, turn: { ...fields, id: fields.id || newId(), prompt } };
    const turn = await this.#calls.unary(this.#stub.createTurn, request, { signal });
    return new Run(this, turn.id, { onPermission, onQuestion, signal });
  }

  /** Starts a turn that replaces the agent's context by a summary, which is its `outputText`. */
  async compact(instructions = "", options: Abortable & { id?: string } = {}): Promise<Run> {
    const request = { sessionId: this.id, instructions, id: options.id || newId() };
    const turn = await this.#calls.unary(this.#stub.compactSession, request, options);
    return new Run(this, turn.id, { signal: options.signal });
  }

  /** Every event once and in order, whatever happens to the connection. It ends only with a `turnId`. */
  async *watch(options: EventFilter & Watching = {}): AsyncGenerator<pb.Event> {
    checkOptions(options, "after", "turnId", "skipDeltas", "onConnection", "signal");
    const request = this.#filter(options);
    const resuming = { ...options, heartbeats: true };
    for await (const batch of this.#calls.resuming(this.#stub.watchEvents, request, resuming)) {
      for (const event of batch.events) {
        options.signal?.throwIfAborted();
        yield event;
      }
      request.afterSequence = batch.cursor ?? request.afterSequence;
    }
  }

  /** Adds a message to a running turn. */
  steer(turnId: string, prompt: string, options: Abortable & { id?: string } = {}): Promise<pb.Item> {
    checkOptions(options, "id", "signal");
    const request = { sessionId: this.id, turnId, prompt, id: options.id || newId() };
    return this.#calls.unary(this.#stub.steerTurn, request, options);
  }

  /** Resolves at once; `turnEnded` follows. */
  cancel(turnId: string, options?: Abortable): Promise<pb.Turn> {
    return this.#calls.unary(this.#stub.cancelTurn, { sessionId: this.id, turnId }, options);
  }

  /** With `updatedInput`, the call runs with that input in place of its own. */
  approve(
    id: string,
    options: Deciding & { forSession?: boolean; updatedInput?: object } = {},
  ): Promise<pb.PermissionRequest> {
    checkOptions(options, "forSession", "updatedInput", "onBehalfOf", "signal");
    const { forSession, ...rest } = options;
    return this.resolve(id, forSession ? Decision.ALLOW_FOR_SESSION : Decision.ALLOW_ONCE, rest);
  }

  /** The model is told `message`. With `cancel`, the turn ends too. */
  deny(id: string, options: Deciding & { message?: string; cancel?: boolean } = {}) {
    checkOptions(options, "message", "cancel", "onBehalfOf", "signal");
    const { cancel, ...rest } = options;
    return this.resolve(id, cancel ? Decision.DENY_AND_CANCEL : Decision.DENY, rest);
  }

  resolve(
    id: string,
    decision: pb.PermissionRequest_Decision,
    options: Deciding & { message?: string; updatedInput?: object } = {},
  ): Promise<pb.PermissionRequest> {
    checkOptions(options, "message", "updatedInput", "onBehalfOf", "signal");
    const { message, updatedInput, onBehalfOf } = options;
    const updatedInputJson = updatedInput && JSON.stringify(updatedInput);
    const request = { sessionId: this.id, id, decision, message, updatedInputJson, onBehalfOf };
    return this.#calls.unary(this.#stub.resolvePermissionRequest, request, options);
  }

  /** Takes, for each part, a choice's label, a list of labels, free text or an Answer. */
  answer(question: pb.Question, given: Answerable[], options?: Abortable): Promise<pb.Question> {
    const request = { sessionId: this.id, id: question.id, answers: answers(question, given) };
    return this.#calls.unary(this.#stub.answerQuestion, request, options);
  }

  decline(question: pb.Question, options?: Abortable): Promise<pb.Question> {
    const request = { sessionId: this.id, id: question.id, decline: true };
    return this.#calls.unary(this.#stub.answerQuestion, request, options);
  }

  /** A run does this by itself for the session's `tools`. */
  answerTool(id: string, result: { output: string; isError?: boolean }, options?: Abortable) {
    return this.#calls.unary(this.#stub.answerToolRequest, { sessionId: this.id, id, ...result }, options);
  }

  async refresh(options?: Abortable): Promise<pb.Session> {
    this.info = await this.#calls.unary(this.#stub.getSession, { sessionId: this.id }, options);
    return this.info;
  }

  /** Replaces the fields that are given, at any depth, even with empty values. A new `agent` swaps the agent. */
  async update(settings: Settings, options?: Abortable): Promise<pb.Session> {
    const session = sessionFields(settings);
    const request = {
      sessionId: this.id,
      session,
      updateMask: { paths: fieldPaths(pb.SessionSchema, session) },
    };
    this.info = await this.#calls.unary(this.#stub.updateSession, request, options);
    this.tools = settings.tools ?? this.tools;
    return this.info;
  }

  /** Cancels the turns and stops the agent. The next turn wakes it. */
  async suspend(options?: Abortable): Promise<pb.Session> {
    this.info = await this.#calls.unary(this.#stub.suspendSession, { sessionId: this.id }, options);
    return this.info;
  }

  /** A copy with the history and the agent's memory up to the end of a turn: the latest by default. */
  async fork(
    fields: Omit<Fields<typeof pb.ForkSessionRequestSchema>, "sessionId"> = {},
    options?: Abortable,
  ) {
    const request = { ...fields, sessionId: this.id, id: fields.id || newId() };
    return new Session(
      this.#calls,
      await this.#calls.unary(this.#stub.forkSession, request, options),
      this.tools,
    );
  }

  /** All that its turns changed, or those from one to another, with the files of every page. */
  diff(fields: TurnRange = {}, options?: Abortable): Promise<pb.Diff> {
    const request = { ...fields, sessionId: this.id, pageSize: 1000 };
    return allFiles((pageToken) => this.#calls.unary(this.#stub.getDiff, { ...request, pageToken }, options));
  }

  /** The same change, for `git apply`. */
  patch(fields: TurnRange = {}, options?: Abortable): Promise<Blob> {
    return this.#calls.download(this.#stub.getPatch, { ...fields, sessionId: this.id }, options);
  }

  /** Pushes what `diff` shows. With its `expectedDigest`, only if the work is still the same. */
  push(fields: Omit<Fields<typeof pb.PushSessionRequestSchema>, "sessionId">, options?: Abortable) {
    return this.#calls.unary(this.#stub.pushSession, { ...fields, sessionId: this.id }, options, PUSH_MS);
  }

  /** What `rewind` would do. */
  previewRewind(
    fields: Omit<Fields<typeof pb.PreviewRewindRequestSchema>, "sessionId" | "pageSize" | "pageToken">,
    options?: Abortable,
  ): Promise<pb.RewindPreview> {
    const request = { ...fields, sessionId: this.id, pageSize: 1000 };
    return allFiles((pageToken) =>
      this.#calls.unary(this.#stub.previewRewind, { ...request, pageToken }, options),
    );
  }

  /** Takes back `turnId` and the turns after it, or the rewind `undoId`. `force` overrides later work. */
  rewind(fields: Omit<Fields<typeof pb.RewindSessionRequestSchema>, "sessionId">, options?: Abortable) {
    const request = { ...fields, sessionId: this.id, id: fields.id || newId() };
    return this.#calls.unary(this.#stub.rewindSession, request, options);
  }

  async delete(options?: Abortable): Promise<void> {
    let attempts = 0;
    const attempt: Calls["agents"]["deleteSession"] = (...call) => {
      attempts++;
      return this.#stub.deleteSession(...call);
    };
    try {
      await this.#calls.unary(attempt, { sessionId: this.id }, options);
    } catch (error) {
      // After a retry, an earlier attempt arrived and its reply was lost.
      if (!(error instanceof NotFound && attempts > 1)) throw error;
    }
  }

  /** An archive that another server can import, or a transcript. */
  export(
    format?: pb.ExportSessionRequest_Format,
    options: Abortable & { withoutWorkspace?: boolean } = {},
  ): Promise<Blob> {
    const { withoutWorkspace, ...rest } = options;
    return this.#calls.download(
      this.#stub.exportSession,
      { sessionId: this.id, format, withoutWorkspace },
      rest,
    );
  }

  /** An attachment, or the whole of a text that was cut short. */
  content(contentId: string, options?: Abortable): Promise<Blob> {
    return this.#calls.download(this.#stub.getContent, { sessionId: this.id, contentId }, options);
  }

  /** A copy of a message, with all that `truncated` says was cut from it put back. */
  async whole<Cut extends Cuttable>(message: Cut, options?: Abortable): Promise<Cut> {
    const copy = structuredClone(message);
    for (const owner of owners(copy)) {
      // A list is cut after the texts in it.
      for (const cut of owner.truncated.splice(0).reverse()) {
        const bytes = await (await this.content(cut.contentId, options)).arrayBuffer();
        restore(owner, cut.field, new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes));
      }
    }
    return copy;
  }

  turn(turnId: string, options?: Abortable): Promise<pb.Turn> {
    return this.#calls.unary(this.#stub.getTurn, { sessionId: this.id, turnId }, options);
  }

  turns(options?: Abortable): AsyncGenerator<pb.Turn> {
    return this.#calls.list(this.#stub.listTurns, { sessionId: this.id }, (page) => page.turns, options);
  }

  /** The transcript, without deltas. */
  items(options: Abortable & { turnId?: string } = {}): AsyncGenerator<pb.Item> {
    checkOptions(options, "turnId", "signal");
    const request = { sessionId: this.id, turnId: options.turnId };
    return this.#calls.list(this.#stub.listItems, request, (page) => page.items, options);
  }

  /** The events so far. */
  events(options: EventFilter & Abortable = {}): AsyncGenerator<pb.Event> {
    checkOptions(options, "after", "turnId", "skipDeltas", "signal");
    const request = { ...this.#filter(options), pageSize: 1000 };
    return this.#calls.list(this.#stub.listEvents, request, (page) => page.events, options);
  }

  permissionRequests(options: Listing = {}): AsyncGenerator<pb.PermissionRequest> {
    checkOptions(options, "pending", "signal");
    const request = {
      sessionId: this.id,
      state: options.pending ? pb.PermissionRequest_State.PENDING : undefined,
    };
    return this.#calls.list(
      this.#stub.listPermissionRequests,
      request,
      (page) => page.permissionRequests,
      options,
    );
  }

  questions(options: Listing = {}): AsyncGenerator<pb.Question> {
    checkOptions(options, "pending", "signal");
    const request = { sessionId: this.id, state: options.pending ? pb.Question_State.PENDING : undefined };
    return this.#calls.list(this.#stub.listQuestions, request, (page) => page.questions, options);
  }

  toolRequests(options: Listing = {}): AsyncGenerator<pb.ToolRequest> {
    checkOptions(options, "pending", "signal");
    const request = { sessionId: this.id, state: options.pending ? pb.ToolRequest_State.PENDING : undefined };
    return this.#calls.list(this.#stub.listToolRequests, request, (page) => page.toolRequests, options);
  }

  #filter({ after = 0, turnId, skipDeltas }: EventFilter) {
    return { sessionId: this.id, afterSequence: BigInt(after), turnId, skipDeltas };
  }
}

async function allFiles<Page extends pb.Diff | pb.RewindPreview>(get: (token: string) => Promise<Page>) {
  const whole = await get("");
  while (whole.nextPageToken) {
    const page = await get(whole.nextPageToken);
    whole.fileChanges.push(...page.fileChanges);
    whole.nextPageToken = page.nextPageToken;
  }
  return whole;
}
