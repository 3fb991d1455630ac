/** A connection to a server, and the calls that concern no single session. */

import type { Abortable, Calls, Watching } from "./calls.js";
import * as pb from "./gen/index.js";
import { checkOptions, type Fields, fieldPaths, newId } from "./inputs.js";
import { Session, type Settings, sessionFields } from "./session.js";
import type { Tool } from "./tools.js";

/** Made by `connect`. */
export class Client {
  readonly #stub: Calls["agents"];

  /** `calls` reaches every RPC, with the same errors and retries: `calls.unary(calls.sandboxes.statFile, {...})`. */
  constructor(readonly calls: Calls) {
    this.#stub = calls.agents;
  }

  /** Ends the calls that are open. The server's sessions and turns go on. */
  close(): void {
    this.calls.close();
  }

  agents(options?: Abortable): AsyncGenerator<pb.Agent> {
    return this.calls.list(this.#stub.listAgents, {}, (page) => page.agents, options);
  }

  agent(agentId: string, options?: Abortable): Promise<pb.Agent> {
    return this.calls.unary(this.#stub.getAgent, { agentId }, options);
  }

  /** Installs an agent now instead of on first use. */
  async installAgent(
    agentId: string,
    options: Abortable & { onProgress?: (message: string) => void } = {},
  ): Promise<pb.Agent> {
    checkOptions(options, "onProgress", "signal");
    for await (const step of this.calls.resuming(this.#stub.installAgent, { agentId }, options)) {
      if (step.message) options.onProgress?.(step.message);
      if (step.agent) return step.agent;
    }
    return this.agent(agentId, options);
  }

  /** The models that an agent offers. The agent is started, and installed if need be. */
  models(agentId: string, options: Abortable & { endpoint?: string } = {}): AsyncGenerator<pb.Model> {
    checkOptions(options, "endpoint", "signal");
    const request = { agentId, endpoint: options.endpoint };
    return this.calls.list(this.#stub.listModels, request, (page) => page.models, options);
  }

  async createSession(settings: Settings, options?: Abortable): Promise<Session> {
    const session = sessionFields({ ...settings, id: settings.id || newId() });
    const info = await this.calls.unary(this.#stub.createSession, { session }, options);
    return new Session(this.calls, info, settings.tools);
  }

  /** A session that exists. Give its `tools` again if this process is to run them. */
  async session(sessionId: string, options: Abortable & { tools?: Tool[] } = {}): Promise<Session> {
    checkOptions(options, "tools", "signal");
    const info = await this.calls.unary(this.#stub.getSession, { sessionId }, options);
    return new Session(this.calls, info, options.tools);
  }

  /** Newest first. With `parentSessionId`, only the children of that session. */
  sessions(
    options: Abortable & {
      state?: pb.Session_State;
      labels?: Record<string, string>;
      parentSessionId?: string;
    } = {},
  ): AsyncGenerator<pb.Session> {
    checkOptions(options, "state", "labels", "parentSessionId", "signal");
    const { signal, ...filter } = options;
    const request = { ...filter, labels: Object.entries(filter.labels ?? {}).map((pair) => pair.join("=")) };
    return this.calls.list(this.#stub.listSessions, request, (page) => page.sessions, { signal });
  }

  /** The same id and settings again change nothing. */
  createEnvironment(fields: Fields<typeof pb.EnvironmentSchema>, options?: Abortable) {
    const environment = { ...fields, id: fields.id || newId() };
    return this.calls.unary(this.calls.environments.createEnvironment, { environment }, options);
  }

  environment(id: string, options?: Abortable): Promise<pb.Environment> {
    return this.calls.unary(this.calls.environments.getEnvironment, { id }, options);
  }

  environments(options?: Abortable): AsyncGenerator<pb.Environment> {
    return this.calls.list(
      this.calls.environments.listEnvironments,
      {},
      (page) => page.environments,
      options,
    );
  }

  /** Replaces the fields that are given, even with empty values; all others stay. */
  updateEnvironment(id: string, environment: Fields<typeof pb.EnvironmentSchema>, options?: Abortable) {
    const request = { id, environment, updateMask: { paths: fieldPaths(pb.EnvironmentSchema, environment) } };
    return this.calls.unary(this.calls.environments.updateEnvironment, request, options);
  }

  async deleteEnvironment(id: string, options?: Abortable): Promise<void> {
    await this.calls.unary(this.calls.environments.deleteEnvironment, { id }, options);
  }

  /** Builds it anew. A build that fails throws FailedPrecondition, and aborting cancels it. */
  async buildEnvironment(id: string, options: Abortable & { onOutput?: (text: string) => void } = {}) {
    checkOptions(options, "onOutput", "signal");
    const { buildEnvironment } = this.calls.environments;
    let build: pb.Build | undefined;
    for await (const step of this.calls.resuming(
      buildEnvironment,
      { id },
      { ...options, heartbeats: true },
    )) {
      if (step.output) options.onOutput?.(step.output);
      build = step.build;
    }
    return build;
  }

  async cancelBuild(id: string, options?: Abortable): Promise<void> {
    await this.calls.unary(this.calls.environments.cancelBuild, { id }, options);
  }

  /** All that waits for an answer, oldest first. */
  inbox(options?: Abortable): AsyncGenerator<pb.InboxEntry> {
    return this.calls.list(this.calls.projects.listInbox, {}, (page) => page.entries, options);
  }

  /** Every session's turns and requests, whatever happens to the connection. Store each batch's cursor. */
  async *feed(options: Watching & { cursor?: bigint; fromNow?: boolean } = {}): AsyncGenerator<pb.FeedBatch> {
    checkOptions(options, "cursor", "fromNow", "onConnection", "signal");
    const request = { cursor: options.cursor, fromNow: options.fromNow };
    const watching = { ...options, heartbeats: true };
    for await (const batch of this.calls.resuming(this.calls.projects.watchFeed, request, watching)) {
      yield batch;
      Object.assign(request, { cursor: batch.cursor, fromNow: false });
    }
  }

  /** What was spent, with the rows of every page. */
  async usage(fields: Fields<typeof pb.GetUsageRequestSchema> = {}, options?: Abortable) {
    const report = await this.calls.unary(this.calls.projects.getUsage, fields, options);
    while (report.nextPageToken) {
      const request = { ...fields, pageToken: report.nextPageToken };
      const page = await this.calls.unary(this.calls.projects.getUsage, request, options);
      report.rows.push(...page.rows);
      report.nextPageToken = page.nextPageToken;
    }
    return report;
  }

  /** A token with fewer rights, to hand to a browser or another service. */
  createToken(token: Fields<typeof pb.TokenSchema> = {}, options?: Abortable): Promise<pb.Token> {
    return this.calls.unary(this.#stub.createToken, { token }, options);
  }
}
