import { useEffect, useEffectEvent, useState } from "react";
import { dismissToast, toast } from "./Toast";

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

/** Single keys, which mean nothing while a person types or a dialog is open. */
export function useKeys(actions: Record<string, (() => unknown) | undefined>): void {
  const onKey = useEffectEvent((event: KeyboardEvent) => {
    const typing = (event.target as Element).closest(
      "textarea, select, input:not([type=radio], [type=checkbox])",
    );
    const action = actions[event.key.toLowerCase()];
    if (!action || typing || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    if (document.querySelector("dialog[open], :popover-open[role=menu]")) return;
    event.preventDefault();
    action();
  });
  useEffect(() => {
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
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
