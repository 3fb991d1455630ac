/** Turns convenient arguments into the API's messages. */

import { type DescField, type DescMessage, type MessageInitShape, ScalarType } from "@bufbuild/protobuf";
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

/** Refuses a misspelt option, which would otherwise be passed over. */
export function checkOptions<Options extends object>(
  options: Options,
  ...known: (keyof Options & string)[]
): void {
  for (const key of Object.keys(options)) {
    if (!(known as string[]).includes(key)) throw unknown("There is no option", key, known);
  }
}

function unknown(lack: string, key: string, known: string[]): InvalidArgument {
  const pairs = (name: string) => {
    const letters = name.toLowerCase().replaceAll("_", "");
    return new Set(Array.from(letters, (_, at) => ` ${letters}`.slice(at, at + 2)));
  };
  // Likeness is the share of pairs of letters that two names have in common.
  const wanted = pairs(key);
  const likeness = (name: string) => {
    const its = [...pairs(name)];
    return (2 * its.filter((pair) => wanted.has(pair)).length) / (its.length + wanted.size);
  };
  const [best] = known.filter((name) => likeness(name) > 0.5).sort((a, b) => likeness(b) - likeness(a));
  const guess = best ? `Did you mean ${best}? ` : "";
  return new InvalidArgument(
    "UNKNOWN_FIELD",
    `${lack} ${key}. ${guess}The choices are: ${known.join(", ")}.`,
  );
}

/**
 * Checks the fields, since protobuf-es would drop a misspelt one unseen. Returns the paths of the innermost
 * ones that are given, as an update's mask has them: an empty message stands for all within it.
 */
export function fieldPaths(schema: DescMessage, fields: object): string[] {
  return Object.entries(fields).flatMap(([key, value]) => {
    if (value === undefined || key.startsWith("$")) return [];
    const field = schema.field[key];
    if (!field) throw unknown(`A ${schema.name} has no field`, key, Object.keys(schema.field));
    if (value === null) return [field.name];
    const inner = valuesOf(field, value).flatMap((each) => checkValue(field, each));
    const hasParts = field.fieldKind === "message" && !field.message.typeName.startsWith("google.");
    return hasParts && inner.length ? inner.map((path) => `${field.name}.${path}`) : [field.name];
  });
}

/** protobuf-es would take a lone object for an empty list, and a string for a list of its letters. */
function valuesOf(field: DescField, value: unknown): unknown[] {
  if (field.fieldKind === "list") return Array.isArray(value) ? value : refuse(field, "an array");
  if (field.fieldKind === "map")
    return isObject(value) ? Object.values(value) : refuse(field, "a plain object");
  return [value];
}

/** protobuf-es would take "false" for true, and `undefined` in a map for the text "undefined". */
function checkValue(field: DescField, value: unknown): string[] {
  if (field.message) {
    return fieldPaths(
      field.message,
      isObject(value) ? value : refuse(field, `the fields of a ${field.message.name}`),
    );
  }
  if (field.enum) {
    const choices = field.enum.values.map((each) => each.localName).join(", ");
    if (typeof value !== "number")
      refuse(field, `a value of pb.${field.enum.parent?.name}_${field.enum.name}: ${choices}`);
  } else if (field.scalar === ScalarType.STRING) {
    if (typeof value !== "string") refuse(field, "text");
  } else if (field.scalar === ScalarType.BOOL) {
    if (typeof value !== "boolean") refuse(field, "true or false");
  } else if (field.scalar === ScalarType.BYTES) {
    if (!(value instanceof Uint8Array)) refuse(field, "a Uint8Array");
  }
  return [];
}

const isObject = (value: unknown): value is object =>
  Object.prototype.toString.call(value) === "[object Object]";

/** The value is not shown, since it may be a secret. */
function refuse(field: DescField, wanted: string): never {
  throw new InvalidArgument("BAD_FIELD", `${field.parent.name}.${field.localName} takes ${wanted}.`);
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
