/** Functions of the caller's that an agent can call. */

import { durationFromMs } from "@bufbuild/protobuf/wkt";
import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import type * as pb from "./gen/index.js";
import { checkOptions, type Fields } from "./inputs.js";

export interface ToolContext {
  /** Aborts when nobody waits for the result any more. */
  signal: AbortSignal;
  /** The same if the call is run again after this process has restarted. */
  requestId: string;
}

export interface Tool {
  declaration: Fields<typeof pb.ToolSchema>;
  call(input: unknown, context: ToolContext): Promise<unknown>;
}

/**
 * A typed function as a tool. `schema` is from any library that implements Standard JSON Schema, such as Zod.
 * A string that the function returns goes to the model as it is, any other value as JSON, and what it throws
 * as the tool's error.
 */
export function tool<Input>(
  name: string,
  description: string,
  schema: StandardSchemaV1<unknown, Input> & StandardJSONSchemaV1,
  run: (input: Input, context: ToolContext) => unknown,
  options: { timeoutMs?: number } = {},
): Tool {
  checkOptions(options, "timeoutMs");
  const { timeoutMs } = options;
  const standard = schema["~standard"];
  return {
    declaration: {
      name,
      description,
      inputSchemaJson: JSON.stringify(standard.jsonSchema.input({ target: "draft-2020-12" })),
      timeout: timeoutMs === undefined ? undefined : durationFromMs(timeoutMs),
    },
    async call(input, context) {
      const parsed = await standard.validate(input); // applies defaults, and checks that JSON Schema cannot say
      if (parsed.issues) throw new TypeError(parsed.issues.map((issue) => issue.message).join("; "));
      return run(parsed.value, context);
    },
  };
}

export async function outcome(called: Tool, inputJson: string, context: ToolContext) {
  try {
    const value = await called.call(JSON.parse(inputJson), context);
    return { output: typeof value === "string" ? value : (JSON.stringify(value) ?? ""), isError: false };
  } catch (error) {
    return { output: String(error), isError: true };
  }
}
