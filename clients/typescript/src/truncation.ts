/** Puts back what the server cut from a message to keep its event small. */

import { type DescMessage, fromJson, isMessage, type Message } from "@bufbuild/protobuf";
import * as pb from "./gen/index.js";

export type Cuttable = Message & { truncated: pb.Truncation[] };
type Holder = Record<string, unknown>;

/** The parts of a message that have a `truncated` field. */
export function owners(message: Cuttable): Cuttable[] {
  const payload = isMessage(message, pb.EventSchema) ? message.payload.value : undefined;
  return payload && "truncated" in payload ? [message, payload] : [message];
}

/** `path` is such as `tool_call.file_changes[0].diff`. The content of a list is JSON. */
export function restore(message: Message, path: string, content: string): void {
  const steps = path.match(/\w+/g) ?? [];
  let holder = message as Holder;
  for (const [at, step] of steps.entries()) {
    const schema = isMessage(holder) ? schemaOf(holder) : undefined;
    const field = schema?.fields.find((each) => each.name === step);
    if (schema && !field) return; // a newer server's field
    if (field?.oneof) holder = holder[field.oneof.localName] as Holder;
    const key = field?.oneof ? "value" : (field?.localName ?? step);
    if (at < steps.length - 1) {
      holder = holder[key] as Holder;
    } else if (schema && field?.fieldKind === "list") {
      const whole = fromJson(schema, { [step]: JSON.parse(content) }, { ignoreUnknownFields: true });
      holder[key] = (whole as Holder)[key];
    } else {
      holder[key] = content;
    }
  }
}

const schemas = new Map<string, DescMessage>();

/** Every message that can be cut is an event or a part of one. */
function schemaOf(message: Message): DescMessage | undefined {
  const add = (schema: DescMessage | undefined) => {
    if (!schema || schemas.has(schema.typeName)) return;
    schemas.set(schema.typeName, schema);
    for (const field of schema.fields) add(field.message);
  };
  add(pb.EventSchema);
  return schemas.get(message.$typeName);
}
