import { useEffect, useEffectEvent, useRef, useState } from "react";
import { dismissToast, toast } from "./Toast";

const SETTLE_MS = 500;
const QUIET_BEFORE_MS = 1000;
const QUIET_AFTER_MS = 600;

/** Runs a command. It is `busy` meanwhile, and its failure is shown. */
export function useAction(): [act: (command: () => Promise<unknown>) => Promise<void>, busy: boolean] {
  const [busy, setBusy] = useState(false);
  async function act(command: () => Promise<unknown>) {
    dismissToast();
    setBusy(true);
    try {
      await command();
    } catch (error) {
      toast((error as Error).message, "bad");
    } finally {
      setBusy(false);
    }
  }
  return [act, busy];
}

/** Loads again whenever `key` changes, and keeps the old value until the new one is there. */
export function useLoaded<T>(
  load: (signal: AbortSignal) => Promise<T>,
  key = "",
): { value?: T; error?: Error } {
  const [result, setResult] = useState<{ value?: T; error?: Error }>({});
  const start = useEffectEvent((signal: AbortSignal, _key: string) => load(signal));
  useEffect(() => {
    const loading = new AbortController();
    start(loading.signal, key).then(
      (value) => loading.signal.aborted || setResult({ value }),
      (error) => loading.signal.aborted || setResult({ error }),
    );
    return () => loading.abort();
  }, [key]);
  return result;
}

/** State that outlives its component and a reload: a draft, or whether a row that scrolled away was open. */
export function useKept<T>(key: string, initial: T): [T, (value: T) => void] {
  const [kept, setKept] = useState<T | null>(() => JSON.parse(sessionStorage.getItem(key) ?? "null"));
  function keep(value: T) {
    setKept(value);
    try {
      sessionStorage.setItem(key, JSON.stringify(value));
    } catch {
      sessionStorage.removeItem(key); // too large to keep, and an older value would be wrong
    }
  }
  return [kept ?? initial, keep];
}

/** False for a moment after `key` changes, so that a repeated press does not act on what comes next. */
export function useSettled(key: string | undefined): boolean {
  const [settled, setSettled] = useState<[string | undefined]>();
  useEffect(() => {
    const timer = setTimeout(setSettled, SETTLE_MS, [key]);
    return () => clearTimeout(timer);
  }, [key]);
  return !!settled && settled[0] === key;
}

const isTyping = ({ target }: Event) =>
  (target as Element).closest("textarea, select, input:not([type=radio], [type=checkbox])");

// The two latest keys that went to the page, and not to a field.
let strayKeys: KeyboardEvent[] = [];
addEventListener(
  "keydown",
  (event) => {
    if (!isTyping(event) && event.key.length === 1) strayKeys = [...strayKeys.slice(-1), event];
  },
  true,
);

/** Single keys, which mean nothing while a person types or a dialog is open.
 *
 * With `alone`, neither does a key that is one of several: those are a word that has missed the prompt.
 */
export function useKeys(actions: Record<string, (() => unknown) | undefined>, alone = false): void {
  const timer = useRef<number>(undefined);
  const onKey = useEffectEvent((event: KeyboardEvent) => {
    clearTimeout(timer.current);
    const action = actions[event.key.toLowerCase()];
    if (!action || isTyping(event) || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    if (document.querySelector("dialog[open], :popover-open[role=menu]")) return;
    event.preventDefault();
    const before = strayKeys.at(-2)?.timeStamp ?? -Infinity;
    if (!alone) action();
    else if (event.timeStamp - before > QUIET_BEFORE_MS) timer.current = setTimeout(action, QUIET_AFTER_MS);
  });
  useEffect(() => {
    const forget = () => clearTimeout(timer.current);
    addEventListener("keydown", onKey);
    addEventListener("pointerdown", forget);
    return () => {
      forget();
      removeEventListener("keydown", onKey);
      removeEventListener("pointerdown", forget);
    };
  }, []);
}

/** The time, which ticks while `running`. */
export function useNow(running: boolean): number {
  const [, tick] = useState(0);
  useEffect(() => {
    const timer = running ? setInterval(() => tick((n) => n + 1), 500) : undefined;
    return () => clearInterval(timer);
  }, [running]);
  return Date.now();
}
