/** Calls over one transport, with typed errors, retries and paging. */

import {
  type CallOptions,
  Code,
  ConnectError,
  createClient,
  type Interceptor,
  type Client as Stub,
  type Transport,
} from "@connectrpc/connect";
import { FailedPrecondition, type SandlotError, Unauthenticated } from "./errors.js";
import * as pb from "./gen/index.js";
import { fieldPaths } from "./inputs.js";
import { Backoff, typed } from "./retry.js";

const ATTEMPT_MS = 120_000;
const RETRY_MS = 30_000;
const WATCHING_RETRY_MS = 3_600_000; // as long as a turn waits for a server, by default
export const SILENCE_MS = 45_000; // three of the server's heartbeats

export interface ConnectOptions {
  address?: string;
  token?: string;
  /** For the main token: the project that its calls are about. A key has its own. */
  project?: string;
  /** How long a call is retried while the server is out of reach: 30 seconds, or an hour during a watch. */
  retryForMs?: number;
  /** A watch that hears nothing for this long, not even a heartbeat, connects anew: 45 seconds unless set. */
  silenceMs?: number;
  /** Connect interceptors, for tracing or logging. */
  interceptors?: Interceptor[];
}

export interface Abortable {
  /** Stops waiting, and throws the signal's reason. What the server has accepted goes on. */
  signal?: AbortSignal;
}

export interface Watching extends Abortable {
  /** Is told the error whenever the stream breaks, and `undefined` whenever it is up. */
  onConnection?: (lost: SandlotError | undefined) => void;
}

type Unary<Request, Reply> = (request: Request, options: CallOptions) => Promise<Reply>;
type Streaming<Request, Reply> = (request: Request, options: CallOptions) => AsyncIterable<Reply>;

export function interceptors({ token = "", project, interceptors = [] }: ConnectOptions): Interceptor[] {
  const bearer = token.trim();
  if (!/^[ -~]*$/.test(bearer)) {
    throw new Unauthenticated("BAD_TOKEN", "The token is not one line of ASCII. Check how it was copied.");
  }
  const authorize: Interceptor = (next) => (request) => {
    if (bearer) request.header.set("authorization", `Bearer ${bearer}`);
    if (project) request.header.set("sandlot-project", project);
    return next(request);
  };
  return [...interceptors, authorize];
}

export const CONNECT_OPTIONS = [
  "address",
  "token",
  "project",
  "retryForMs",
  "silenceMs",
  "interceptors",
] as const;

/** Checks each request as it was written. An interceptor would see it only once unknown keys are dropped. */
function checking(transport: Transport): Transport {
  return {
    async unary(method, signal, timeoutMs, header, input, context) {
      fieldPaths(method.input, input);
      return transport.unary(method, signal, timeoutMs, header, input, context);
    },
    async stream(method, signal, timeoutMs, header, input, context) {
      // Only the first is checked: the rest of an upload is bytes, and Connect wraps what a sender throws.
      const requests = input[Symbol.asyncIterator]();
      const first = await requests.next();
      if (!first.done) fieldPaths(method.input, first.value);
      async function* all() {
        if (!first.done) yield first.value;
        yield* { [Symbol.asyncIterator]: () => requests };
      }
      return transport.stream(method, signal, timeoutMs, header, all(), context);
    },
  };
}

export class Calls {
  /** The generated stubs, with the token. */
  readonly agents: Stub<typeof pb.AgentService>;
  readonly environments: Stub<typeof pb.EnvironmentService>;
  readonly projects: Stub<typeof pb.ProjectService>;
  readonly sandboxes: Stub<typeof pb.SandboxService>;
  readonly #retryForMs: number | undefined;
  readonly #address: string;
  readonly #silenceMs: number;
  readonly #open = new Set<AbortController>();
  readonly #disconnect: (() => void) | undefined;
  readonly #watches = new Set<AbortController>(); // that have reached the server
  #closed: SandlotError | undefined;

  constructor(transport: Transport, address: string, options: ConnectOptions, disconnect?: () => void) {
    this.agents = createClient(pb.AgentService, checking(transport));
    this.environments = createClient(pb.EnvironmentService, checking(transport));
    this.projects = createClient(pb.ProjectService, checking(transport));
    this.sandboxes = createClient(pb.SandboxService, checking(transport));
    this.#address = address;
    this.#retryForMs = options.retryForMs;
    this.#silenceMs = options.silenceMs ?? SILENCE_MS;
    this.#disconnect = disconnect;
  }

  get #patienceMs(): number {
    return this.#retryForMs ?? (this.#watches.size ? WATCHING_RETRY_MS : RETRY_MS);
  }

  close(): void {
    this.#closed = new FailedPrecondition("CLIENT_CLOSED", "The client is closed. Connect again.");
    for (const call of this.#open) call.abort(this.#closed);
    this.#disconnect?.();
  }

  /** Repeats `attempt`, which must be safe to repeat, while the server is out of reach. */
  async #retrying<Reply>(
    attempt: (signal: AbortSignal) => Promise<Reply>,
    options: Abortable = {},
  ): Promise<Reply> {
    const backoff = new Backoff(this.#patienceMs);
    const call = this.#begin(options.signal);
    try {
      while (true) {
        call.signal.throwIfAborted();
        try {
          return await attempt(call.signal);
        } catch (failure) {
          call.signal.throwIfAborted();
          await backoff.pauseAfter(typed(failure, this.#address), call.signal);
        }
      }
    } finally {
      call.end();
    }
  }

  unary<Request, Reply>(
    method: Unary<Request, Reply>,
    request: NoInfer<Request>,
    options?: Abortable,
    timeoutMs = ATTEMPT_MS,
  ): Promise<Reply> {
    return this.#retrying((signal) => method(request, { signal, timeoutMs }), options);
  }

  /** What `pick` takes from each page, fetched as it is read. */
  async *list<Request, Page extends { nextPageToken: string }, Resource>(
    method: Unary<Request, Page>,
    request: NoInfer<Request>,
    pick: (page: Page) => Resource[],
    options?: Abortable,
  ): AsyncGenerator<Resource> {
    let pageToken = "";
    do {
      const page = await this.unary(method, { ...request, pageToken }, options);
      yield* pick(page);
      pageToken = page.nextPageToken;
    } while (pageToken);
  }

  /** A stream that is opened again if it breaks. The caller keeps the cursor in `request` up to date. */
  async *resuming<Request, Reply>(
    method: Streaming<Request, Reply>,
    request: NoInfer<Request>,
    { signal, onConnection, heartbeats }: Watching & { heartbeats?: boolean } = {},
  ): AsyncGenerator<Reply> {
    const call = this.#begin(signal);
    let backoff = new Backoff(this.#patienceMs);
    try {
      while (true) {
        call.signal.throwIfAborted();
        let up = false;
        try {
          for await (const reply of this.#stream(method, request, call.signal, heartbeats)) {
            if (!up) {
              up = true;
              if (heartbeats) this.#watches.add(call);
              backoff = new Backoff(this.#patienceMs);
              onConnection?.(undefined);
            }
            yield reply;
          }
          return;
        } catch (failure) {
          call.signal.throwIfAborted();
          const error = typed(failure, this.#address);
          onConnection?.(error);
          await backoff.pauseAfter(error, call.signal);
        }
      }
    } finally {
      call.end();
    }
  }

  /** A whole stream of `HttpBody`, with its media type. */
  download<Request>(
    method: Streaming<Request, { data: Uint8Array; contentType: string }>,
    request: NoInfer<Request>,
    options?: Abortable,
  ): Promise<Blob> {
    return this.#retrying(async (signal) => {
      const pieces: BlobPart[] = [];
      let type = "";
      for await (const body of this.#stream(method, request, signal)) {
        pieces.push(body.data as Uint8Array<ArrayBuffer>);
        type ||= body.contentType;
      }
      return new Blob(pieces, { type });
    }, options);
  }

  /** One attempt. Connect leaves a stream open when its reader leaves, so it is always aborted. */
  async *#stream<Request, Reply>(
    method: Streaming<Request, Reply>,
    request: Request,
    signal: AbortSignal,
    heartbeats = false,
  ): AsyncGenerator<Reply> {
    const attempt = this.#begin(signal);
    const silent = () => attempt.abort(new ConnectError("it sends no heartbeats", Code.Unavailable));
    const listen = () => (heartbeats ? setTimeout(silent, this.#silenceMs) : undefined);
    let timer = listen();
    try {
      for await (const reply of method(request, { signal: attempt.signal })) {
        clearTimeout(timer); // a slow reader is not a silent server
        yield reply;
        timer = listen();
      }
    } finally {
      clearTimeout(timer);
      attempt.abort();
      attempt.end();
    }
  }

  /** A controller that follows `signal` and `close`. */
  #begin(signal: AbortSignal | undefined): AbortController & { end(): void } {
    const call = new AbortController();
    const follow = () => call.abort(signal?.reason);
    if (this.#closed) call.abort(this.#closed);
    if (signal?.aborted) follow();
    signal?.addEventListener("abort", follow);
    this.#open.add(call);
    const end = () => {
      signal?.removeEventListener("abort", follow);
      this.#open.delete(call);
      this.#watches.delete(call);
    };
    return Object.assign(call, { end });
  }
}
