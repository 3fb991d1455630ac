/** A file's change, as numbered lines and as the notes beside its name. */

import { pb } from "@sandlot/client";
import { parsePatch, type StructuredPatchHunk } from "diff";
import { words } from "./format";

export interface Line {
  kind: "added" | "removed" | "same" | "hunk";
  before?: number;
  after?: number;
  /** With its leading mark. */
  text: string;
}

const KINDS: Record<string, Line["kind"]> = { "+": "added", "-": "removed", "\\": "hunk", "@": "hunk" };
const OMISSIONS: Record<number, string> = {
  [pb.FileChange_Omission.BINARY]: "Binary",
  [pb.FileChange_Omission.TOO_LARGE]: "Too large to show",
  [pb.FileChange_Omission.MODE_ONLY]: "Mode only",
  [pb.FileChange_Omission.IGNORED]: "Ignored by git",
  [pb.FileChange_Omission.MOVED_ONLY]: "Moved only",
  [pb.FileChange_Omission.EMPTY]: "Empty",
};

const lineOf = (text: string): Line => ({ kind: KINDS[text.charAt(0)] ?? "same", text });

export function linesOf(diff: string): Line[] {
  const body = diff.replace(/^--- .*\n\+\+\+ .*\n/, "");
  const raw = body ? body.replace(/\n$/, "").split("\n") : [];
  let hunks: StructuredPatchHunk[] = [];
  try {
    hunks = parsePatch(body).flatMap((file) => file.hunks);
  } catch {}
  // One that was cut short, or that an agent miscounted, has no numbers. None of it may be left out.
  if (hunks.reduce((sum, hunk) => sum + hunk.lines.length + 1, 0) !== raw.length) return raw.map(lineOf);
  const lines: Line[] = [];
  for (const hunk of hunks) {
    let [before, after] = [hunk.oldStart, hunk.newStart];
    lines.push({ kind: "hunk", text: raw[lines.length] ?? "" });
    for (const line of hunk.lines.map(lineOf)) {
      if (line.kind === "same" || line.kind === "removed") line.before = before++;
      if (line.kind === "same" || line.kind === "added") line.after = after++;
      lines.push(line);
    }
  }
  return lines;
}

export const nameOf = ({ oldPath, path }: pb.FileChange) => (oldPath ? `${oldPath} → ${path}` : path);

export function notesOf(change: pb.FileChange): string[] {
  return [
    change.kind !== pb.FileChange_Kind.MODIFIED && words(pb.FileChange_Kind[change.kind]),
    OMISSIONS[change.omission] ?? (!change.diff && !change.oldPath && "Content not shown"),
    !!change.oldMode && `${change.oldMode} → ${change.newMode}`,
  ].filter((note) => note !== false);
}
