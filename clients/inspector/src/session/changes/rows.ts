/** Lays a whole diff, and the tree of its files, out as flat lists, so that only what is in view is drawn. */

import type { pb } from "@sandlot/client";
import { type Line, linesOf } from "../../parts/diffLines";

export interface File {
  change: pb.FileChange;
  lines: Line[];
}

/** `places` are indexes into the file's lines: none for its heading, and two when side by side. -1 is a gap. */
export interface Row {
  file: File;
  places: number[];
}

export interface Branch {
  path: string;
  name: string;
  depth: number;
  file?: File;
}

export const filesOf = (diff: pb.Diff): File[] =>
  diff.fileChanges.map((change) => ({ change, lines: linesOf(change.diff) }));

export function rowsOf(files: File[], split: boolean, folded: string[]): Row[] {
  const rows: Row[] = [];
  for (const file of files) {
    rows.push({ file, places: [] });
    const lines = folded.includes(file.change.path) ? [] : file.lines;
    const runOf = (kind: Line["kind"], from: number) => {
      let to = from;
      while (lines[to]?.kind === kind) to++;
      return to - from;
    };
    for (let at = 0; at < lines.length; ) {
      const kind = lines[at]?.kind;
      if (!split || kind === "hunk" || kind === "same") {
        rows.push({ file, places: split && kind === "same" ? [at, at] : [at] });
        at++;
        continue;
      }
      const removed = runOf("removed", at);
      const added = runOf("added", at + removed);
      for (let n = 0; n < Math.max(removed, added); n++) {
        rows.push({ file, places: [n < removed ? at + n : -1, n < added ? at + removed + n : -1] });
      }
      at += removed + added;
    }
  }
  return rows;
}

/** The files come sorted by path. */
export function treeOf(files: File[]): Branch[] {
  const branches = new Map<string, Branch>();
  for (const file of files) {
    const steps = file.change.path.split("/");
    for (const [depth, name] of steps.entries()) {
      const isFile = depth === steps.length - 1;
      const path = steps.slice(0, depth + 1).join("/") + (isFile ? "" : "/");
      branches.set(path, { path, name, depth, file: isFile ? file : undefined });
    }
  }
  return [...branches.values()];
}
