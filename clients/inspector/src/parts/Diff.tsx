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

const OMISSIONS: Record<number, string> = {
  [pb.FileChange_Omission.BINARY]: "Binary",
  [pb.FileChange_Omission.TOO_LARGE]: "Too large to show",
  [pb.FileChange_Omission.MODE_ONLY]: "Mode only",
  [pb.FileChange_Omission.IGNORED]: "Ignored by git",
  [pb.FileChange_Omission.MOVED_ONLY]: "Moved only",
  [pb.FileChange_Omission.EMPTY]: "Empty",
};

const Diff = memo(({ change, cut }: { change: pb.FileChange; cut: boolean }) => {
  const [limit, setLimit] = useState(FIRST_LINES);
  const lines = parse(change.diff);
  // Where the server did not count, only a whole diff can be counted here.
  const total = (kind: string) => (cut ? 0 : lines.filter((line) => line.kind === kind).length);
  const [added, removed] = [change.addedLines ?? total("added"), change.removedLines ?? total("removed")];
  const notes = [
    change.kind !== pb.FileChange_Kind.MODIFIED && words(pb.FileChange_Kind[change.kind]),
    OMISSIONS[change.omission] ?? (!change.diff && !change.oldPath && "Content not shown"),
    change.oldMode && `${change.oldMode} → ${change.newMode}`,
    cut && "Cut short",
  ];
  return (
    <figure className="diff">
      <figcaption>
        <code>{change.oldPath ? `${change.oldPath} → ${change.path}` : change.path}</code>
        <span className="muted">{notes.filter(Boolean).join(" · ")}</span>
        {added + removed > 0 && (
          <>
            <span className="good push">+{added}</span>
            <span className="bad">−{removed}</span>
          </>
        )}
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

/** `truncated` is that of the message that holds the changes. */
export function Diffs({ changes, truncated }: { changes: pb.FileChange[]; truncated: pb.Truncation[] }) {
  const [limit, setLimit] = useState(FIRST_FILES);
  return (
    <>
      {changes.slice(0, limit).map((change, at) => (
        <Diff
          key={at}
          change={change}
          cut={truncated.some(({ field }) => field.endsWith(`file_changes[${at}].diff`))}
        />
      ))}
      {changes.length > limit && (
        <Button className="more" onClick={() => setLimit(limit + 100)}>
          {plural(changes.length - limit, "more file")}
        </Button>
      )}
    </>
  );
}
