/** The page's one client, and what its calls say about the server. */

import type { DescMethod, Message } from "@bufbuild/protobuf";
import { MethodOptions_IdempotencyLevel } from "@bufbuild/protobuf/wkt";
import { Code, ConnectError, type Interceptor } from "@connectrpc/connect";
import { connect } from "@sandlot/client";
import { asCurl } from "./curl";
import { observable } from "./observable";
import { token } from "./token";

export interface Command {
  name: string;
  curl: string;
  timeMs: number;
  error: string;
}

const KEPT_COMMANDS = 200;
const UNLISTED = ["WriteProcessInput", "ResizeProcess"]; // keystrokes, which may be passwords

export const status = observable<"online" | "offline" | "signed out">("online");
export const commands = observable<Command[]>([]);

function record(method: DescMethod, request: Message, error = ""): void {
  const reads = method.idempotency === MethodOptions_IdempotencyLevel.NO_SIDE_EFFECTS;
  if (reads || UNLISTED.includes(method.name)) return;
  const command = { name: method.name, curl: asCurl(method, request), timeMs: Date.now(), error };
  commands.set([command, ...commands.get()].slice(0, KEPT_COMMANDS));
}

const observe: Interceptor = (next) => async (request) => {
  if (token()) request.header.set("authorization", `Bearer ${token()}`);
  try {
    const response = await next(request);
    status.set("online");
    if (!request.stream) record(request.method, request.message);
    return response;
  } catch (failure) {
    if (request.signal.aborted) throw failure;
    const { code, rawMessage, details } = ConnectError.from(failure);
    if (code === Code.Unauthenticated) status.set("signed out");
    else if (code === Code.Unavailable || (code === Code.Unknown && !details.length)) status.set("offline");
    else if (!request.stream) record(request.method, request.message, rawMessage);
    throw failure;
  }
};

// Commands carry ids, so they can wait out a restart however long it takes.
export const client = connect({ retryForMs: Infinity, interceptors: [observe] });
export const { calls } = client;

export async function all<T>(source: AsyncIterable<T>, limit = Infinity): Promise<T[]> {
  const values: T[] = [];
  for await (const value of source) if (values.push(value) >= limit) break;
  return values;
}

/** Over plain HTTP, since gRPC-Web cannot stream a request. */
export async function upload(method: string, path: string, query: Record<string, string>, body: File) {
  const headers = { authorization: `Bearer ${token()}` };
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, headers, body }).catch(
    () => {
      throw new Error(
        `${body.name} was not sent: it cannot be read, or the server is out of reach. Try again.`,
      );
    },
  );
  const reply = await response
    .json()
    .catch(() => ({ message: `The server refused ${body.name} (${response.status}).` }));
  if (!response.ok) throw new Error(reply.message);
  return reply;
}
