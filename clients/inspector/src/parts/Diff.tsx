import { pb } from "@sandlot/client";
import { memo, useState } from "react";
import { Button } from "./controls";
import { plural, words } from "./format";

const FIRST_LINES = 80;
const FIRST_FILES = 20;

interface Line {
  kind: "added" | "removed" | "same" | "hunk";
  number?: number;
  text: string;
}

function parse(diff: string): Line[] {
  const lines: Line[] = [];
  let [before, after, inHunk] = [0, 0, false];
  for (const text of diff.replace(/\n$/, "").split("\n")) {
    if (text.startsWith("@@")) {
      const found = text.match(/-(\d+).*?\+(\d+)/);
      [before, after] = [Number(found?.[1] ?? 1), Number(found?.[2] ?? 1)];
      if (inHunk) lines.push({ kind: "hunk", text });
      inHunk = true;
    } else if (!inHunk) {
      if (text && !/^(---|\+\+\+|diff|index|new|deleted|===|Index)/.test(text))
        lines.push({ kind: "hunk", text });
    } else if (text.startsWith("+")) {
      lines.push({ kind: "added", number: after++, text });
    } else if (text.startsWith("-")) {
      lines.push({ kind: "removed", number: before++, text });
    } else if (text.startsWith("\\")) {
      lines.push({ kind: "hunk", text });
    } else {
      before++;
      lines.push({ kind: "same", number: after++, text });
    }
  }
  return lines;
}

const Diff = memo(({ change }: { change: pb.FileChange }) => {
  const [limit, setLimit] = useState(FIRST_LINES);
  const lines = parse(change.diff);
  const total = (kind: string) => lines.filter((line) => line.kind === kind).length;
  return (
    <figure className="diff">
      <figcaption>
        <code>{change.oldPath ? `${change.oldPath} → ${change.path}` : change.path}</code>
        {change.kind !== pb.FileChange_Kind.MODIFIED && (
          <span className="muted">{words(pb.FileChange_Kind[change.kind])}</span>
        )}
        <span className="good push">+{total("added")}</span>
        <span className="bad">−{total("removed")}</span>
      </figcaption>
      {lines.slice(0, limit).map((line, at) => (
        <div key={at} className={`line ${line.kind}`} data-number={line.number}>
          {line.text}
        </div>
      ))}
      {lines.length > limit && (
        <Button className="more" onClick={() => setLimit(limit + 2000)}>
          {plural(lines.length - limit, "more line")}
        </Button>
      )}
    </figure>
  );
});

export function Diffs({ changes }: { changes: pb.FileChange[] }) {
  const [limit, setLimit] = useState(FIRST_FILES);
  return (
    <>
      {changes.slice(0, limit).map((change, at) => (
        <Diff key={at} change={change} />
      ))}
      {changes.length > limit && (
        <Button className="more" onClick={() => setLimit(limit + 100)}>
          {plural(changes.length - limit, "more file")}
        </Button>
      )}
    </>
  );
}
