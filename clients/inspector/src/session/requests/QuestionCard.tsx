import type { pb } from "@sandlot/client";
import { CircleHelp } from "lucide-react";
import { type ReactNode, useRef, useState } from "react";
import { Button } from "../../parts/controls";
import { useAction, useKept, useKeys } from "../../parts/hooks";
import { may } from "../../server/caller";
import { useSession, useWhole } from "../context";

type Given = Record<number, { choices: string[]; text: string }>;

export function QuestionCard({
  asked,
  note,
  keys,
}: {
  asked: pb.Question;
  note?: ReactNode;
  keys?: boolean;
}) {
  const session = useSession();
  const [question, loadWhole] = useWhole(asked);
  const [given, setGiven] = useKept<Given>(`answer ${session.id} ${asked.id}`, {});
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
  useKeys(
    keys && may("answer")
      ? Object.fromEntries(choices.map(({ label }, at) => [at + 1, pickByKey(label)]))
      : {},
  );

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
          <fieldset key={at} className="part" disabled={!may("answer")} onFocus={() => setKeyed(at)}>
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
                {keys && at === keyed && place < 9 && <kbd className="push">{place + 1}</kbd>}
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
      <div className="actions" hidden={!may("answer")}>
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
