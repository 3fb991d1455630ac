/** The entry point for browsers: gRPC-Web, through the server's HTTP front. */

import { createGrpcWebTransport } from "@connectrpc/connect-web";
import { Calls, CONNECT_OPTIONS, type ConnectOptions, interceptors } from "./calls.js";
import { Client } from "./client.js";
import { InvalidArgument } from "./errors.js";
import { checkOptions } from "./inputs.js";

export * from "./common.js";

/** A client of the HTTP front at the URL `address`, which is the page's own origin unless set. */
export function connect(options: ConnectOptions = {}): Client {
  checkOptions(options, ...CONNECT_OPTIONS);
  const baseUrl = options.address?.trim() || globalThis.location?.origin || "";
  if (!/^https?:\/\/./i.test(baseUrl)) {
    throw new InvalidArgument("BAD_ADDRESS", `"${baseUrl}" is not a URL. Write http://HOST:PORT.`);
  }
  const transport = createGrpcWebTransport({ baseUrl, interceptors: interceptors(options) });
  return new Client(new Calls(transport, baseUrl, options));
}
