/** Tells failures that may pass from those that will not, and paces the attempts. */

import { Code, ConnectError } from "@connectrpc/connect";
import * as errors from "./errors.js";
import { ErrorInfoSchema } from "./gen/google/rpc/error_details_pb.js";

const BY_CODE: Partial<Record<Code, typeof errors.SandlotError>> = {
  [Code.InvalidArgument]: errors.InvalidArgument,
  [Code.NotFound]: errors.NotFound,
  [Code.AlreadyExists]: errors.AlreadyExists,
  [Code.FailedPrecondition]: errors.FailedPrecondition,
  [Code.OutOfRange]: errors.OutOfRange,
  [Code.ResourceExhausted]: errors.ResourceExhausted,
  [Code.Unauthenticated]: errors.Unauthenticated,
  [Code.PermissionDenied]: errors.PermissionDenied,
  [Code.Unavailable]: errors.Unavailable,
};
// How a lost connection shows, directly or through a proxy. The server's own errors carry a reason as well.
const LOST = [
  Code.Unavailable,
  Code.Canceled,
  Code.Aborted,
  Code.DeadlineExceeded,
  Code.DataLoss,
  Code.Internal,
  Code.Unknown,
];
const PASSING_REASONS = [
  "UNREACHABLE",
  "SHUTTING_DOWN",
  "SESSION_CLOSED",
  "REPLICA_UNAVAILABLE",
  "STORE_UNAVAILABLE",
];
const FIRST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 2000;

export function typed(cause: unknown, address: string): errors.SandlotError {
  if (cause instanceof errors.SandlotError) return cause;
  if (!(cause instanceof ConnectError)) throw cause;
  const reason = cause.findDetails(ErrorInfoSchema)[0]?.reason;
  if (!reason && cause.rawMessage.startsWith("serialize binary: ")) {
    const message = `The request cannot be sent (${cause.rawMessage}). Check the types of its fields.`;
    return new errors.InvalidArgument("BAD_FIELD", message, { cause });
  }
  // Connect calls a stream that was cut in the middle of a message a protocol error.
  if (!reason && (LOST.includes(cause.code) || cause.rawMessage.startsWith("protocol error"))) {
    const remedy = "Start one with `sandlot serve`, or check the address and the TLS settings.";
    const message = `Cannot reach a Sandlot server at ${address} (${cause.rawMessage}). ${remedy}`;
    return new errors.Unavailable("UNREACHABLE", message, { cause });
  }
  const code = Code[cause.code].replace(/\B[A-Z]/g, "_$&").toUpperCase();
  return new (BY_CODE[cause.code] ?? errors.SandlotError)(reason ?? code, cause.rawMessage, { cause });
}

export class Backoff {
  #deadline: number | undefined;
  #pause = FIRST_PAUSE_MS;

  constructor(readonly forMs: number) {}

  /** Waits until the next attempt is due. Throws the error if there is to be none. */
  async pauseAfter(error: errors.SandlotError, signal: AbortSignal): Promise<void> {
    const now = performance.now();
    this.#deadline ??= now + this.forMs;
    if (!PASSING_REASONS.includes(error.reason) || now >= this.#deadline) throw error;
    const pause = Math.min(this.#pause * (0.5 + Math.random() / 2), this.#deadline - now);
    this.#pause = Math.min(this.#pause * 2, LONGEST_PAUSE_MS);
    await new Promise<void>((resolve) => {
      const timer = setTimeout(wake, pause);
      signal.addEventListener("abort", wake);
      function wake() {
        clearTimeout(timer);
        signal.removeEventListener("abort", wake);
        resolve();
      }
    });
  }
}
