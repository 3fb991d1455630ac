import type { Line } from "../../parts/diffLines";

export interface Comment {
  path: string;
  number: number;
  /** The line, with its leading mark. */
  code: string;
  text: string;
}

/** By `keyOf`. One whose line has changed since is no longer shown in the diff, but is still sent. */
export type Comments = Record<string, Comment>;

export const numberOf = (line: Line) => line.after ?? line.before ?? 0;
export const keyOf = (path: string, line: Line) => JSON.stringify([path, numberOf(line), line.text]);

export function asPrompt(comments: Comment[]): string {
  const parts = comments.map(({ path, number, code, text }) => {
    const place = `${path}, line ${number}${code.startsWith("-") ? " of the old version" : ""}`;
    return `${place}:\n> ${code.slice(1).trimEnd()}\n${text.trim()}`;
  });
  return ["Please address these comments on your changes.", ...parts].join("\n\n");
}
