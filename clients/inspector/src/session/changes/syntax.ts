/** Colours for the lines in view, worked out when they are first drawn. */

import type { ElementContent, RootContent } from "hast";
import { common, createLowlight } from "lowlight";
import type { Line } from "../../parts/diffLines";

type Token = [className: string, text: string];

const BLOCK_LINES = 200; // coloured together, so that a comment of several lines is known as one
const MAX_BLOCK_CHARS = 40_000;
const lowlight = createLowlight(common);
const coloured = new WeakMap<Line, Token[]>();

export function tokensOf(path: string, lines: Line[], at: number): Token[] {
  const line = lines[at] as Line;
  const language = path.split(/[./]/).at(-1)?.toLowerCase() ?? "";
  if (!coloured.has(line) && lowlight.registered(language)) {
    let [start, end] = [at, at];
    while (start % BLOCK_LINES && lines[start - 1]?.kind !== "hunk") start--;
    while (++end % BLOCK_LINES && lines[end] && lines[end]?.kind !== "hunk");
    const otherSide = line.kind === "removed" ? "added" : "removed";
    colour(
      language,
      lines.slice(start, end).filter(({ kind }) => kind !== otherSide && kind !== "hunk"),
    );
  }
  return coloured.get(line) ?? [["", line.text.slice(1)]];
}

function colour(language: string, lines: Line[]): void {
  const text = lines.map((line) => line.text.slice(1)).join("\n");
  if (text.length > MAX_BLOCK_CHARS) return;
  const rows: Token[][] = [[]];
  function walk(node: RootContent | ElementContent, className: string) {
    if (node.type === "element")
      for (const child of node.children) walk(child, [node.properties.className].flat().join(" "));
    if (node.type !== "text") return;
    for (const [at, piece] of node.value.split("\n").entries()) {
      if (at) rows.push([]);
      rows.at(-1)?.push([className, piece]);
    }
  }
  for (const node of lowlight.highlight(language, text).children) walk(node, "");
  for (const [at, line] of lines.entries()) coloured.set(line, rows[at] ?? []);
}
