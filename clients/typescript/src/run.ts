/** A turn that is under way. */

import type { Abortable } from "./calls.js";
import { FailedPrecondition, InvalidArgument, ResourceExhausted } from "./errors.js";
import * as pb from "./gen/index.js";
import type { Answerable } from "./inputs.js";
import type { Session } from "./session.js";
import { outcome } from "./tools.js";

type MaybePromise<T> = T | Promise<T>;

/** The callbacks are called while the run is read. Without them, the turn waits until somebody answers. */
export interface RunOptions extends Abortable {
  onPermission?: (request: pb.PermissionRequest) => MaybePromise<boolean | pb.PermissionRequest_Decision>;
  /** Returns an answer for each part, or nothing to decline. */
  onQuestion?: (question: pb.Question) => MaybePromise<Answerable[] | undefined>;
}

/** Iterate for the turn's events. Leaving cancels nothing, and reading again goes on from there. */
export class Run implements AsyncIterable<pb.Event> {
  readonly #session: Session;
  readonly #options: RunOptions;
  readonly #messages = new Set<string>();
  readonly #toolCalls = new Map<string, AbortController>();
  readonly #toolFailure = new AbortController();
  #cursor = 0n;
  #unanswered: pb.Event["payload"] | undefined;
  #ended: pb.Turn | undefined;

  constructor(
    session: Session,
    readonly id: string,
    options: RunOptions,
  ) {
    this.#session = session;
    this.#options = options;
  }

  [Symbol.asyncIterator](): AsyncGenerator<pb.Event> {
    return this.#events(false);
  }

  /** What the agent says, as it comes, with a blank line between messages. Sub-agents are left out. */
  async *text(): AsyncGenerator<string> {
    let speaking = "";
    for await (const { payload } of this) {
      if (payload.case === "itemDelta" && this.#messages.has(payload.value.itemId)) {
        const { itemId, text } = payload.value;
        yield speaking && speaking !== itemId ? `\n\n${text}` : text;
        speaking = itemId;
      }
    }
  }

  /** Waits for the turn's end. A failed turn is returned, not thrown: see its `stopReason`. */
  async result(): Promise<pb.Turn> {
    for await (const _ of this.#events(true));
    const { signal } = this.#options;
    return this.#session.whole(this.#ended ?? (await this.#session.turn(this.id, { signal })), { signal });
  }

  steer(prompt: string, options?: Abortable & { id?: string }): Promise<pb.Item> {
    return this.#session.steer(this.id, prompt, options);
  }

  cancel(options?: Abortable): Promise<pb.Turn> {
    return this.#session.cancel(this.id, options);
  }

  async *#events(skipDeltas: boolean): AsyncGenerator<pb.Event> {
    if (this.#ended) return;
    await this.#callBack();
    const signal = AbortSignal.any([this.#toolFailure.signal, ...[this.#options.signal ?? []].flat()]);
    const watch = this.#session.watch({ after: this.#cursor, turnId: this.id, skipDeltas, signal });
    for await (const event of watch) {
      this.#cursor = event.sequence;
      this.#note(event.payload);
      yield event;
      if (this.#ended) return;
      await this.#callBack();
    }
  }

  #note(payload: pb.Event["payload"]): void {
    switch (payload.case) {
      case "itemStarted":
        if (payload.value.kind.case === "agentMessage" && !payload.value.parentItemId) {
          this.#messages.add(payload.value.id);
        }
        break;
      case "permissionRequested":
      case "questionAsked":
        this.#unanswered = payload;
        break;
      case "toolRequested":
        this.#callTool(payload.value).catch((error) => this.#toolFailure.abort(error));
        break;
      case "toolResolved":
        this.#toolCalls.get(payload.value.id)?.abort();
        break;
      case "turnEnded":
        this.#ended = payload.value;
    }
  }

  /** Is repeated if the reader left, or a callback threw, before the answer was sent. */
  async #callBack(): Promise<void> {
    const { onPermission, onQuestion, signal } = this.#options;
    const [session, asked] = [this.#session, this.#unanswered];
    const pending = { pending: true, signal };
    if (asked?.case === "permissionRequested" && asked.value.state === pb.PermissionRequest_State.PENDING) {
      if (onPermission && (await isAmong(asked.value, session.permissionRequests(pending)))) {
        const verdict = await onPermission(await session.whole(asked.value, { signal }));
        const { ALLOW_ONCE, DENY } = pb.PermissionRequest_Decision;
        const decision = verdict === true ? ALLOW_ONCE : verdict || DENY;
        await unlessClosed(session.resolve(asked.value.id, decision, { signal }));
      }
    } else if (asked?.case === "questionAsked" && asked.value.state === pb.Question_State.PENDING) {
      if (onQuestion && (await isAmong(asked.value, session.questions(pending)))) {
        const question = await session.whole(asked.value, { signal });
        const answers = await onQuestion(question);
        await unlessClosed(
          answers?.length
            ? session.answer(question, answers, { signal })
            : session.decline(question, { signal }),
        );
      }
    }
    this.#unanswered = undefined;
  }

  /** Runs beside the reading, so that an agent's parallel calls stay parallel. */
  async #callTool(request: pb.ToolRequest): Promise<void> {
    const { id, name } = request;
    const session = this.#session;
    const tool = session.tools.find((each) => each.declaration.name === name);
    if (!tool) return;
    const waiting = new AbortController();
    this.#toolCalls.set(id, waiting);
    try {
      if (!(await isAmong(request, session.toolRequests({ pending: true })))) return;
      const { inputJson } = await session.whole(request);
      const result = await outcome(tool, inputJson, { signal: waiting.signal, requestId: id });
      const answered = session.answerTool(id, result).catch((error) => {
        if (!(error instanceof InvalidArgument || error instanceof ResourceExhausted)) throw error;
        return session.answerTool(id, { output: error.message, isError: true }); // such as a result too large
      });
      await unlessClosed(answered);
    } finally {
      this.#toolCalls.delete(id);
    }
  }
}

/** A run that is read late, or taken up again, replays what was answered long ago. */
async function isAmong({ id }: { id: string }, pending: AsyncIterable<{ id: string }>): Promise<boolean> {
  for await (const each of pending) if (each.id === id) return true;
  return false;
}

/** A request may be closed while its answer is on the way, as the next events then show. */
async function unlessClosed(answering: Promise<unknown>): Promise<void> {
  try {
    await answering;
  } catch (error) {
    if (!(error instanceof FailedPrecondition)) throw error;
  }
}
