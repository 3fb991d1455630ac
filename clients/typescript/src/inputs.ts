/** Turns convenient arguments into the API's messages. */

import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import { InvalidArgument } from "./errors.js";
import type * as pb from "./gen/index.js";

/** A message's fields as a plain object, any of which may be left out. */
export type Fields<Schema extends DescMessage> = Omit<
  Exclude<MessageInitShape<Schema>, { $typeName: string }>,
  "$typeName" | "$unknown"
>;
export type Answerable = string | string[] | Fields<typeof pb.Question_AnswerSchema>;

/** `crypto.randomUUID` is missing from pages that are served without TLS. */
export function newId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The protobuf names of the fields that are given. protobuf-es would drop a misspelt one unseen. */
export function fieldNames(schema: DescMessage, fields: object): string[] {
  return Object.entries(fields).flatMap(([key, value]) => {
    if (value === undefined || key.startsWith("$")) return [];
    const field = schema.field[key];
    if (!field) {
      const known = Object.keys(schema.field).join(", ");
      throw new InvalidArgument("UNKNOWN_FIELD", `A ${schema.name} has no field ${key}. It has: ${known}.`);
    }
    if (field.fieldKind === "enum" && typeof value !== "number") {
      const remedy = `Write it as a value of pb.${schema.name}_${field.enum.name}.`;
      throw new InvalidArgument("BAD_FIELD", `${key} is ${JSON.stringify(value)}. ${remedy}`);
    }
    if (field.message && field.fieldKind !== "map") {
      for (const each of [value].flat())
        if (each && typeof each === "object") fieldNames(field.message, each);
    }
    return [field.name];
  });
}

/** A string is a choice if the part offers it, in any letter case, and else the person's own words. */
export function answers(question: pb.Question, given: Answerable[]) {
  return given.map((answer, at) => {
    if (typeof answer === "object" && !Array.isArray(answer)) return answer;
    const labels = question.parts[at]?.choices.map((choice) => choice.label) ?? [];
    const find = (word: string) =>
      labels.includes(word) ? word : labels.find((label) => label.toLowerCase() === word.toLowerCase());
    const words = [answer].flat();
    return {
      choices: words.flatMap((word) => find(word) ?? []),
      text: words.filter((word) => find(word) === undefined).join(", "),
    };
  });
}
