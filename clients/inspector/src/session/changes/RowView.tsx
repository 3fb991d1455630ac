import { ChevronRight, X } from "lucide-react";
import { Button } from "../../parts/controls";
import { visibleLine } from "../../parts/Diff";
import { type Line, nameOf, notesOf } from "../../parts/diffLines";
import { visible } from "../../parts/format";
import { may } from "../../server/caller";
import { type Comment, type Comments, keyOf, numberOf } from "./comments";
import type { File, Row } from "./rows";
import { tokensOf } from "./syntax";

interface Props {
  row: Row;
  folded: boolean;
  fold: () => void;
  comments: Comments;
  setComment: (key: string, comment?: Comment) => void;
}

export function RowView({ row: { file, places }, folded, fold, comments, setComment }: Props) {
  const { change, lines } = file;
  if (!places.length) {
    return (
      <button type="button" className="file" aria-expanded={!folded} onClick={fold}>
        <ChevronRight />
        <code>{visible(nameOf(change))}</code>
        <span className="muted">{notesOf(change).join(" · ")}</span>
        {!!(change.addedLines || change.removedLines) && (
          <>
            <span className="good push">+{change.addedLines}</span>
            <span className="bad">−{change.removedLines}</span>
          </>
        )}
      </button>
    );
  }
  const keys = [...new Set(places)].flatMap((at) => (lines[at] ? [keyOf(change.path, lines[at])] : []));
  function begin(line: Line) {
    const key = keyOf(change.path, line);
    setComment(
      key,
      comments[key] ?? { path: change.path, number: numberOf(line), code: line.text, text: "" },
    );
  }
  return (
    <div>
      <div className="sides">
        {places.map((at, side) => (
          <Side key={side} file={file} at={at} isOld={places.length === 2 && side === 0} begin={begin} />
        ))}
      </div>
      {keys.map((key) => {
        const comment = comments[key];
        return (
          comment && (
            <div key={key} className="comment">
              <textarea
                aria-label={`Comment on line ${comment.number}`}
                placeholder="What should change here?"
                // biome-ignore lint/a11y/noAutofocus: it has just been asked for
                autoFocus={!comment.text}
                value={comment.text}
                onChange={({ target }) => setComment(key, { ...comment, text: target.value })}
                onBlur={() => comment.text || setComment(key)}
              />
              <Button icon={X} title="Remove the comment" onClick={() => setComment(key)} />
            </div>
          )
        );
      })}
    </div>
  );
}

function Side({
  file,
  at,
  isOld,
  begin,
}: {
  file: File;
  at: number;
  isOld: boolean;
  begin: (line: Line) => void;
}) {
  const line = file.lines[at];
  if (!line || line.kind === "hunk") return <div className="side hunk">{line && visibleLine(line.text)}</div>;
  const number = isOld ? line.before : numberOf(line);
  return (
    <div className={`side ${line.kind}`}>
      <button
        type="button"
        aria-label={`Add a comment on ${line.kind === "removed" ? "old " : ""}line ${number}`}
        disabled={!may("prompt")}
        onClick={() => begin(line)}
      >
        {number}
      </button>
      <span className="mark">{line.text.charAt(0)}</span>
      <code>
        {tokensOf(file.change.path, file.lines, at).map(([className, text], place) => (
          <span key={place} className={className}>
            {visibleLine(text)}
          </span>
        ))}
      </code>
    </div>
  );
}
