/** The entry point for Node: gRPC, straight to the server or through its HTTP front. */

import { readFileSync } from "node:fs";
import { connect as dial } from "node:net";
import { homedir } from "node:os";
import { join } from "node:path";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { Calls, CONNECT_OPTIONS, type ConnectOptions, interceptors, SILENCE_MS } from "./calls.js";
import { Client } from "./client.js";
import { InvalidArgument } from "./errors.js";
import { checkOptions } from "./inputs.js";

export * from "./common.js";

const DEFAULT_ADDRESS = "127.0.0.1:7460";

/** Paths of PEM files. With no `caFile` the public authorities are trusted; the others are for mutual TLS. */
export interface Tls {
  caFile?: string;
  certFile?: string;
  keyFile?: string;
}

/**
 * A client of the server at `address`, else at SANDLOT_ADDRESS, else on this machine. The token is `token`,
 * else SANDLOT_TOKEN, else, for an address on this machine only, the local server's.
 */
export function connect(options: ConnectOptions & { tls?: Tls } = {}): Client {
  checkOptions(options, ...CONNECT_OPTIONS, "tls");
  checkOptions(options.tls ?? {}, "caFile", "certFile", "keyFile");
  const address = (options.address || process.env.SANDLOT_ADDRESS || "").trim() || localAddress();
  const tls = options.tls ?? tlsFromEnvironment();
  const socket = address.match(/^unix:(?:\/\/)?(.+)/)?.[1];
  const url = socket ? new URL("http://localhost") : urlOf(address, tls !== undefined);
  const isLocal = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  const token = options.token ?? (process.env.SANDLOT_TOKEN || (isLocal ? dataFile("token") : ""));

  // Missing heartbeats end a stream. Pings end the dead connection, which the next would reuse.
  const pingMs = (options.silenceMs ?? SILENCE_MS) / 2;
  const sessionManager = new Http2SessionManager(
    url,
    { pingIntervalMs: pingMs, pingTimeoutMs: pingMs },
    socket
      ? { createConnection: () => dial(socket) }
      : { ca: pem(tls?.caFile), cert: pem(tls?.certFile), key: pem(tls?.keyFile) },
  );
  const transport = createGrpcTransport({
    baseUrl: url.origin,
    sessionManager,
    interceptors: interceptors({ ...options, token }),
  });
  return new Client(new Calls(transport, address, options, () => sessionManager.abort()));
}

function urlOf(address: string, secure: boolean): URL {
  const found = address.match(/^(https?):\/\/([^/]+)\/?$/i) ?? address.match(/^()([^/]+:\d+)$/);
  const url = `${secure ? "https" : found?.[1] || "http"}://${found?.[2]}`;
  if (!found || !URL.canParse(url)) {
    throw new InvalidArgument("BAD_ADDRESS", `"${address}" is not an address. Write HOST:PORT or unix:PATH.`);
  }
  return new URL(url);
}

/** Where the server that uses the local data folder said that it listens. */
function localAddress(): string {
  try {
    return JSON.parse(dataFile("server.json")).address.replace(/^(0\.0\.0\.0|\[::\]):/, "localhost:");
  } catch {
    return DEFAULT_ADDRESS;
  }
}

function dataFile(name: string): string {
  const { SANDLOT_DATA_DIR, XDG_DATA_HOME } = process.env;
  const folder = SANDLOT_DATA_DIR || join(XDG_DATA_HOME || "~/.local/share", "sandlot");
  try {
    return readFileSync(join(expandHome(folder), name), "utf8").trim();
  } catch {
    return "";
  }
}

function tlsFromEnvironment(): Tls | undefined {
  const {
    SANDLOT_CA_FILE: caFile,
    SANDLOT_CLIENT_CERT_FILE: certFile,
    SANDLOT_CLIENT_KEY_FILE: keyFile,
  } = process.env;
  return caFile || certFile || keyFile ? { caFile, certFile, keyFile } : undefined;
}

function pem(path: string | undefined): string | undefined {
  if (!path) return undefined;
  let text: string;
  try {
    text = readFileSync(expandHome(path), "utf8");
  } catch (cause) {
    throw new InvalidArgument("BAD_TLS", `Cannot read ${path}. Check the path.`, { cause });
  }
  const start = text.indexOf("-----BEGIN");
  if (start < 0)
    throw new InvalidArgument("BAD_TLS", `${path} is not a PEM file. Convert it, or check the path.`);
  return text.slice(start);
}

function expandHome(path: string): string {
  return path.replace(/^~(?=$|\/)/, homedir);
}
