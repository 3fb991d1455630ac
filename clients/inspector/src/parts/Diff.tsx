import type { pb } from "@sandlot/client";
import { memo, useState } from "react";
import { Button } from "./controls";
import { linesOf, nameOf, notesOf } from "./diffLines";
import { plural, visible } from "./format";

const FIRST_LINES = 80;
const FIRST_FILES = 20;

/** A file with Windows' line ends has one on each line. */
export const visibleLine = (text: string) => visible(text.replace(/\r$/, "␍"));

const Diff = memo(({ change, cut }: { change: pb.FileChange; cut: boolean }) => {
  const [limit, setLimit] = useState(FIRST_LINES);
  const lines = linesOf(change.diff).filter(({ kind }, at) => at || kind !== "hunk");
  // Where the server did not count, only a whole diff can be counted here.
  const total = (kind: string) => (cut ? 0 : lines.filter((line) => line.kind === kind).length);
  const [added, removed] = [change.addedLines ?? total("added"), change.removedLines ?? total("removed")];
  const notes = [...notesOf(change), cut && "Cut short"];
  return (
    <figure className="diff">
      <figcaption>
        <code>{visible(nameOf(change))}</code>
        <span className="muted">{notes.filter(Boolean).join(" · ")}</span>
        {added + removed > 0 && (
          <>
            <span className="good push">+{added}</span>
            <span className="bad">−{removed}</span>
          </>
        )}
      </figcaption>
      {lines.slice(0, limit).map((line, at) => (
        <div key={at} className={`line ${line.kind}`} data-number={line.after ?? line.before}>
          {visibleLine(line.text)}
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
