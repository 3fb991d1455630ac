import { pb } from "@sandlot/client";
import { ArrowDown, Pencil, ShieldQuestion } from "lucide-react";
import { type ReactNode, useLayoutEffect, useRef, useState } from "react";
import { Button } from "../../parts/controls";
import { Diffs } from "../../parts/Diff";
import { clock, firstLine, ms, prettyJson, visible } from "../../parts/format";
import { useAction, useKept, useKeys, useSettled } from "../../parts/hooks";
import { Markdown } from "../../parts/Markdown";
import { may } from "../../server/caller";
import { useSession, useWhole } from "../context";
import { correctionOf } from "./correction";

const { ALLOW_ONCE, ALLOW_FOR_SESSION, DENY, DENY_AND_CANCEL } = pb.PermissionRequest_Decision;
const ASKS: Partial<Record<pb.ToolCall_Category, string>> = {
  [pb.ToolCall_Category.COMMAND]: "Run this command?",
  [pb.ToolCall_Category.EDIT]: "Make this change?",
};

interface Props {
  asked: pb.PermissionRequest;
  note?: ReactNode;
  keys?: boolean;
  held?: boolean;
}

export function PermissionCard({ asked, note, keys, held }: Props) {
  const session = useSession();
  const [{ id, subject, title, expireTime, truncated }, loadWhole] = useWhole(asked);
  const [message, setMessage] = useKept(`reason ${session.id} ${id}`, "");
  const [corrected, setCorrected] = useKept<string | false>(`corrected ${session.id} ${id}`, false);
  const [act, sending] = useAction();
  const { box, hasMore, endSeen, measure } = useOverflow();
  const busy = !useSettled(id) || sending || !!held;
  const call = subject.case === "toolCall" ? subject.value : undefined;
  const correction = call && correctionOf(call);
  const isCorrecting = corrected !== false;
  const unseen = !isCorrecting && (!endSeen || !!loadWhole);

  const decide = (decision: pb.PermissionRequest_Decision) => () =>
    busy ||
    act(async () => {
      const updatedInput = isCorrecting && decision === ALLOW_ONCE ? correction?.input(corrected) : undefined;
      await session.resolve(id, decision, { message, updatedInput });
    });
  const allowOnce = unseen ? undefined : decide(ALLOW_ONCE);
  const allowAlways = unseen || isCorrecting || !call ? undefined : decide(ALLOW_FOR_SESSION);
  useKeys(keys && may("answer") ? { y: allowOnce, a: allowAlways, n: decide(DENY) } : {}, true);
  const hotkey = (key: string) => (keys ? key : undefined);

  return (
    <section className="request" aria-label="Permission request">
      <h2 aria-live="polite">
        <ShieldQuestion />
        {call
          ? (ASKS[call.category] ?? `Allow “${visible(firstLine(call.title) || call.name)}”?`)
          : "Carry out this plan?"}
        <small className="push">
          {note} {expireTime && `Denied at ${clock(ms(expireTime))}`}
        </small>
      </h2>
      <div
        ref={box}
        className={hasMore ? "preview has-more" : "preview"}
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it is scrolled by keyboard
        tabIndex={0}
        hidden={isCorrecting}
        onScroll={measure}
      >
        <div>
          {subject.case === "plan" && <Markdown text={visible(subject.value.replaceAll("\r\n", "\n"))} />}
          {/* Nothing of a command or its arguments is folded away: all of it is what gets allowed. */}
          {call && (call.command || !call.fileChanges.length) && (
            <pre className="line-to-run">
              {visible(call.command?.line ?? (prettyJson(call.inputJson) || title))}
            </pre>
          )}
          {call && <Diffs changes={call.fileChanges} truncated={truncated} />}
        </div>
      </div>
      {isCorrecting && (
        <textarea
          className="line-to-run"
          aria-label="Corrected call"
          spellCheck={false}
          value={corrected}
          onChange={({ target }) => setCorrected(target.value)}
        />
      )}
      {hasMore && (
        <Button
          className="rest"
          icon={ArrowDown}
          onClick={() => box.current?.scrollBy(0, box.current.clientHeight * 0.8)}
        >
          There is more below{!endSeen && may("answer") && ". Read to the end to allow it"}
        </Button>
      )}
      {loadWhole}
      {may("answer") && (
        <fieldset className="actions" disabled={busy}>
          <Button className="primary" hotkey={hotkey("Y")} disabled={!allowOnce} onClick={allowOnce}>
            {isCorrecting ? "Allow as corrected" : call ? "Allow once" : "Approve"}
          </Button>
          {call && (
            <Button
              hotkey={hotkey("A")}
              title="This same command, path or tool"
              disabled={!allowAlways}
              onClick={allowAlways}
            >
              Allow for session
            </Button>
          )}
          <Button hotkey={hotkey("N")} onClick={decide(DENY)}>
            Deny
          </Button>
          <Button className="quiet" onClick={decide(DENY_AND_CANCEL)}>
            Deny and stop
          </Button>
          {correction && !loadWhole && (
            <Button
              icon={Pencil}
              title={isCorrecting ? "Drop the correction" : "Correct it"}
              aria-pressed={isCorrecting}
              onClick={() => setCorrected(!isCorrecting && correction.text)}
            />
          )}
          <input
            aria-label="Reason"
            placeholder="Or say why not"
            value={message}
            onChange={(event) => setMessage(event.target.value)}
            onKeyDown={(event) => event.key === "Enter" && !event.nativeEvent.isComposing && decide(DENY)()}
          />
        </fieldset>
      )}
    </section>
  );
}

/** Whether a box has more below what it shows, and whether its end has been in view. */
function useOverflow() {
  const box = useRef<HTMLDivElement>(null);
  const [hasMore, setHasMore] = useState(false);
  const [seenHeight, setSeenHeight] = useState(0);
  const [height, setHeight] = useState(Infinity);
  const [measure] = useState(() => () => {
    const { scrollHeight = 0, scrollTop = 0, clientHeight = 0 } = box.current ?? {};
    const more = scrollHeight - scrollTop - clientHeight > 2;
    setHasMore(more);
    setHeight(scrollHeight);
    if (!more) setSeenHeight(scrollHeight);
  });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(measure);
    for (const each of [box.current, box.current?.firstElementChild]) if (each) observer.observe(each);
    return () => observer.disconnect();
  }, [measure]);
  return { box, hasMore, endSeen: seenHeight >= height, measure };
}
