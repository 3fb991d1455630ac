/** What waits on a person, one thing at a time, under every tab. */

import { pb } from "@sandlot/client";
import { CircleHelp, ShieldQuestion } from "lucide-react";
import { type ReactNode, useEffect, useRef, useState } from "react";
import { Code } from "../parts/Code";
import { Button } from "../parts/controls";
import { Diffs } from "../parts/Diff";
import { clock, firstLine, ms, prettyJson } from "../parts/format";
import { useAction, useKeys } from "../parts/hooks";
import { Markdown } from "../parts/Markdown";
import { href, route } from "../route";
import type { Live } from "../server/live";
import { useSession, useWhole } from "./context";

const { ALLOW_ONCE, ALLOW_FOR_SESSION, DENY, DENY_AND_CANCEL } = pb.PermissionRequest_Decision;
const SETTLE_MS = 300;
const ASKS: Partial<Record<pb.ToolCall_Category, string>> = {
  [pb.ToolCall_Category.COMMAND]: "Run this command?",
  [pb.ToolCall_Category.EDIT]: "Make this change?",
};

/** Keys that were meant for the terminal must not answer anything. */
const useAnswerKeys: typeof useKeys = (actions) => useKeys(route.useValue()[2] === "terminal" ? {} : actions);

/** Spells out the characters that could hide or reorder part of a command. */
const visible = (line: string) =>
  line.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

export function Requests({ live: { transcript } }: { live: Live }) {
  const pending = [...transcript.pending.values()];
  const [first, ...others] = pending.filter((entry) => entry.case !== "toolRequest");
  if (first?.case === "question" || first?.case === "permissionRequest") {
    const { itemId, childSessionId } = first.value;
    const from = childSessionId ? (
      <a href={href("sessions", childSessionId)}>From a child session</a>
    ) : (
      transcript.item(itemId)?.parentItemId && "From a sub-agent"
    );
    const note = (
      <>
        {from}
        {others.length > 0 && `${from ? " · " : ""}${others.length} more after this`}
      </>
    );
    return first.case === "question" ? (
      <QuestionCard key={first.key} asked={first.value} note={note} />
    ) : (
      <PermissionCard key={first.key} asked={first.value} note={note} />
    );
  }
  if (pending[0]?.case !== "toolRequest") return null;
  return (
    <div className="queued">
      Waiting for the program that runs the tool <code>{pending[0].value.name}</code>
    </div>
  );
}

function PermissionCard({ asked, note }: { asked: pb.PermissionRequest; note: ReactNode }) {
  const session = useSession();
  const [{ id, subject, title, expireTime, truncated }, loadWhole] = useWhole(asked);
  const [message, setMessage] = useState("");
  const [act, sending] = useAction();
  // A double click or key press must not answer the next request unseen.
  const [settled, setSettled] = useState(false);
  useEffect(() => {
    const timer = setTimeout(setSettled, SETTLE_MS, true);
    return () => clearTimeout(timer);
  }, []);
  const busy = sending || !settled;
  const decide = (decision: pb.PermissionRequest_Decision) => () =>
    busy || act(() => session.resolve(id, decision, { message }));
  const call = subject.case === "toolCall" ? subject.value : undefined;
  useAnswerKeys({ y: decide(ALLOW_ONCE), a: call && decide(ALLOW_FOR_SESSION), n: decide(DENY) });

  return (
    <section className="request" aria-label="Permission request">
      <h2 aria-live="polite">
        <ShieldQuestion />
        {call
          ? (ASKS[call.category] ?? `Allow “${firstLine(call.title) || call.name}”?`)
          : "Carry out this plan?"}
        <small className="push">
          {note} {expireTime && `Denied at ${clock(ms(expireTime))}`}
        </small>
      </h2>
      <div className="preview">
        {subject.case === "plan" && <Markdown text={subject.value} />}
        {/* Nothing of a command is folded away: all of it is what gets allowed. */}
        {call?.command && <pre className="line-to-run">{visible(call.command.line)}</pre>}
        {call && <Diffs changes={call.fileChanges} truncated={truncated} />}
        {call && !call.command && !call.fileChanges.length && (
          <Code text={call.inputJson ? prettyJson(call.inputJson) : title} lines={100} />
        )}
        {loadWhole}
      </div>
      <fieldset className="actions" disabled={busy}>
        <Button className="primary" hotkey="Y" onClick={decide(ALLOW_ONCE)}>
          {call ? "Allow once" : "Approve"}
        </Button>
        {call && (
          <Button hotkey="A" title="This same command, path or tool" onClick={decide(ALLOW_FOR_SESSION)}>
            Allow for session
          </Button>
        )}
        <Button hotkey="N" onClick={decide(DENY)}>
          Deny
        </Button>
        <Button className="quiet" onClick={decide(DENY_AND_CANCEL)}>
          Deny and stop
        </Button>
        <input
          aria-label="Reason"
          placeholder="Or say why not"
          value={message}
          onChange={(event) => setMessage(event.target.value)}
          onKeyDown={(event) => event.key === "Enter" && !event.nativeEvent.isComposing && decide(DENY)()}
        />
      </fieldset>
    </section>
  );
}

function QuestionCard({ asked, note }: { asked: pb.Question; note: ReactNode }) {
  const session = useSession();
  const [question, loadWhole] = useWhole(asked);
  const [given, setGiven] = useState<Record<number, { choices: string[]; text: string }>>({});
  const [act, busy] = useAction();
  const submit = useRef<HTMLButtonElement>(null);
  const { parts } = question;
  const answers = parts.map((_, at) => given[at] ?? { choices: [], text: "" });
  const open = answers.findIndex(({ choices, text }) => !choices.length && !text.trim());
  const [keyed, setKeyed] = useState(0); // the part that the number keys pick in

  function pick(at: number, label: string) {
    const { choices = [], text = "" } = answers[at] ?? {};
    const toggled = choices.includes(label) ? choices.filter((each) => each !== label) : [...choices, label];
    setGiven({
      ...given,
      [at]: parts[at]?.multiple ? { choices: toggled, text } : { choices: [label], text: "" },
    });
    if (!parts[at]?.multiple) setKeyed(Math.min(at + 1, parts.length - 1));
  }

  const choices = parts[keyed]?.choices.slice(0, 9) ?? [];
  const pickByKey = (label: string) => () => {
    pick(keyed, label);
    submit.current?.focus();
  };
  useAnswerKeys(Object.fromEntries(choices.map(({ label }, at) => [at + 1, pickByKey(label)])));

  return (
    <form
      className="request"
      aria-label="Question"
      onSubmit={(event) => {
        event.preventDefault();
        if (open >= 0) setKeyed(open);
        else if (!busy) act(() => session.answer(question, answers));
      }}
    >
      <h2 aria-live="polite">
        <CircleHelp /> The agent asks <small className="push">{note}</small>
      </h2>
      <div className="preview">
        {parts.map((part, at) => (
          <fieldset key={at} className="part" onFocus={() => setKeyed(at)}>
            <legend>{part.text}</legend>
            {part.choices.map(({ label, description }, place) => (
              <label key={place} className="check choice">
                <input
                  type={part.multiple ? "checkbox" : "radio"}
                  name={String(at)}
                  checked={answers[at]?.choices.includes(label)}
                  onChange={() => pick(at, label)}
                />
                {label} <small>{description}</small>
                {at === keyed && place < 9 && <kbd className="push">{place + 1}</kbd>}
              </label>
            ))}
            {part.freeText && (
              <input
                aria-label="Your own answer"
                placeholder={part.choices.length ? "Or your own answer" : "Your answer"}
                value={answers[at]?.text}
                onChange={({ target }) =>
                  setGiven({
                    ...given,
                    [at]: { choices: (part.multiple && answers[at]?.choices) || [], text: target.value },
                  })
                }
              />
            )}
          </fieldset>
        ))}
        {loadWhole}
      </div>
      <div className="actions">
        <Button ref={submit} type="submit" className="primary" aria-disabled={open >= 0 || busy}>
          Answer
        </Button>
        <Button disabled={busy} onClick={() => act(() => session.decline(question))}>
          Decline
        </Button>
      </div>
    </form>
  );
}
