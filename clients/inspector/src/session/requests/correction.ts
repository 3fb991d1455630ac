import type { pb } from "@sandlot/client";
import { prettyJson } from "../../parts/format";

/** What a person edits to correct a call, and how that becomes its input: a command's line, or else JSON. */
export function correctionOf({ inputJson, command }: pb.ToolCall) {
  const input = objectIn(inputJson);
  if (!input) return undefined;
  const field = command && Object.keys(input).find((name) => input[name] === command.line);
  if (field) return { text: command.line, input: (line: string) => ({ ...input, [field]: line }) };
  return {
    text: prettyJson(inputJson),
    input(text: string) {
      const edited = objectIn(text);
      if (!edited) throw new Error("The correction is not a JSON object. Mend it, or drop it.");
      return edited;
    },
  };
}

function objectIn(json: string): Record<string, unknown> | undefined {
  try {
    const value = JSON.parse(json);
    return value?.constructor === Object ? value : undefined;
  } catch {
    return undefined;
  }
}
