/** What the client throws: one class for each gRPC status code that Sandlot uses. */

/** A call failed. `reason` is stable, such as `UNKNOWN_AGENT`; `message` is for people. */
export class SandlotError extends Error {
  override name = "SandlotError";

  constructor(
    readonly reason: string,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export class InvalidArgument extends SandlotError {
  override name = "InvalidArgument";
}

export class NotFound extends SandlotError {
  override name = "NotFound";
}

export class AlreadyExists extends SandlotError {
  override name = "AlreadyExists";
}

export class FailedPrecondition extends SandlotError {
  override name = "FailedPrecondition";
}

export class OutOfRange extends SandlotError {
  override name = "OutOfRange";
}

export class ResourceExhausted extends SandlotError {
  override name = "ResourceExhausted";
}

export class Unauthenticated extends SandlotError {
  override name = "Unauthenticated";
}

export class PermissionDenied extends SandlotError {
  override name = "PermissionDenied";
}

/** The server stayed out of reach for `retryForMs`. A command may still have been accepted. */
export class Unavailable extends SandlotError {
  override name = "Unavailable";
}
