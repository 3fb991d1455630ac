/** Writes any call as the curl command that makes it, from the HTTP rule in its descriptor. */

import { create, type DescMethod, getOption, type JsonObject, toJson } from "@bufbuild/protobuf";
import { http } from "#client/gen/google/api/annotations_pb";
import { caller } from "./caller";

const quote = (text: string) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(method: DescMethod, request: object): string {
  const { pattern, body } = getOption(method, http);
  const fields = toJson(method.input, create(method.input, request as never)) as JsonObject;
  // With its id, the server would take the command for a repeat, and do nothing.
  if (fields.turn) delete (fields.turn as JsonObject).id;
  if (/^(Steer|Compact|Rewind|Fork)/.test(method.name)) delete fields.id;
  const take = (name: string) => {
    const key = method.input.fields.find((field) => field.name === name)?.jsonName ?? name;
    const value = fields[key];
    delete fields[key];
    return value;
  };
  const path = String(pattern.value).replace(/\{(\w+)\}/g, (_, name) =>
    encodeURIComponent(String(take(name))),
  );
  const data = body && JSON.stringify(body === "*" ? fields : (take(body) ?? {}));
  const query = new URLSearchParams();
  for (const [name, values] of Object.entries(body === "*" ? {} : fields)) {
    for (const value of [values].flat()) query.append(name, String(value));
  }
  const verb = pattern.case === "get" || pattern.case === "post" ? "" : ` -X ${pattern.case?.toUpperCase()}`;
  const project = caller.get()?.project;
  const url = `${location.origin}${path}${query.size ? `?${query}` : ""}`;
  return [
    `curl${method.methodKind === "unary" ? "" : " -N"}${verb} ${quote(url)}`,
    `-H "authorization: Bearer \${SANDLOT_TOKEN:?set it to a key, or to the file token in the data folder}"`,
    ...(project && project !== "default" ? [`-H ${quote(`sandlot-project: ${project}`)}`] : []),
    ...(data ? [`-d ${quote(data)}`] : []),
  ].join(" \\\n  ");
}
