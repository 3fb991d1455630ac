/** What the package exports in Node and in a browser alike. */

export type { Abortable, Calls, ConnectOptions, Watching } from "./calls.js";
export { Client } from "./client.js";
export * from "./errors.js";
export * as pb from "./gen/index.js";
export type { Answerable, Fields } from "./inputs.js";
export { Run, type RunOptions } from "./run.js";
export { type EventFilter, Session, type Settings, type TurnOptions } from "./session.js";
export { type Tool, type ToolContext, tool } from "./tools.js";
export { type Entry, Transcript } from "./transcript.js";
