/** A shell in the session's sandbox. It runs on the server, so it is still there after a reload. */

import { NotFound, pb } from "@sandlot/client";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal as Xterm } from "@xterm/xterm";
import { newId } from "#client/inputs";
import { copy } from "../parts/browser";
import "@xterm/xterm/css/xterm.css";
import { useEffect, useRef, useState } from "react";
import { Button } from "../parts/controls";
import { useAction } from "../parts/hooks";
import { toast } from "../parts/Toast";
import { all, calls } from "../server/connection";

type Target = { sandboxId: string; processId: string };

const PREFIX = "inspector-";
const stub = calls.sandboxes;

export default function Terminal({ sandboxId }: { sandboxId: string }) {
  const [opened, setOpened] = useState(0);
  return <Shell key={opened} sandboxId={sandboxId} reopen={() => setOpened(opened + 1)} />;
}

function Shell({ sandboxId, reopen }: { sandboxId: string; reopen: () => void }) {
  const box = useRef<HTMLDivElement>(null);
  const [processId, setProcessId] = useState("");
  const [ended, setEnded] = useState("");
  const [act] = useAction();

  useEffect(() => {
    if (!box.current) return;
    const leaving = new AbortController();
    const screen = new Xterm({
      fontFamily: getComputedStyle(box.current).fontFamily,
      fontSize: 13,
      scrollback: 5000,
      theme: { background: "#141413", foreground: "#e7e5e0" },
    });
    const fit = new FitAddon();
    screen.loadAddon(fit);
    screen.attachCustomKeyEventHandler((event) => !isForBrowser(event, screen));
    const restoreStyles = withoutInlineStyles();
    screen.open(box.current);
    fit.fit();
    screen.focus();
    const observer = new ResizeObserver(() => fit.fit());
    observer.observe(box.current);
    attach(screen, sandboxId, leaving.signal, setProcessId).then(setEnded, (error) => {
      if (!leaving.signal.aborted)
        setEnded(error instanceof NotFound ? "The shell has ended." : error.message);
    });
    return () => {
      leaving.abort();
      observer.disconnect();
      screen.dispose();
      restoreStyles();
    };
  }, [sandboxId]);

  return (
    <>
      <div className="toolbar">
        <small role="status">{ended || "A shell in the session’s sandbox. Shift+Tab leaves it."}</small>
        {ended ? (
          <Button className="push" onClick={reopen}>
            New shell
          </Button>
        ) : (
          <Button
            className="push"
            disabled={!processId}
            onClick={() => act(() => calls.unary(stub.deleteProcess, { sandboxId, processId }))}
          >
            End shell
          </Button>
        )}
      </div>
      <div className="shell">
        <div ref={box} />
      </div>
    </>
  );
}

/** Ctrl+C copies a selection, and else interrupts. Ctrl+V pastes, and Shift+Tab leaves. */
function isForBrowser(event: KeyboardEvent, screen: Xterm): boolean {
  const key = event.key.toLowerCase();
  if (event.ctrlKey && key === "c" && (event.shiftKey || screen.hasSelection())) {
    event.preventDefault();
    if (event.type === "keydown" && screen.hasSelection())
      copy(screen.getSelection()).then(() => screen.clearSelection());
    return true;
  }
  return (key === "tab" && event.shiftKey) || (event.ctrlKey && key === "v");
}

/** Joins the shell that is running, or starts one. Resolves with how it ended. */
async function attach(screen: Xterm, sandboxId: string, signal: AbortSignal, onStart: (id: string) => void) {
  // Keys wait for the shell, and then go one request at a time, so that none overtakes another.
  let typed = "";
  let started = (_: Target) => {};
  let sent = new Promise<Target>((resolve) => {
    started = resolve;
  });
  let replaying = false; // old output may hold questions to the terminal, whose answers would be typed now
  screen.onData((keys) => {
    if (replaying && keys.startsWith("\u001b")) return;
    typed += keys;
    sent = sent.then(async (target) => {
      const data = new TextEncoder().encode(typed);
      typed = "";
      // Not retried: keys that arrive a minute late do harm.
      if (data.length)
        await stub
          .writeProcessInput({ ...target, data })
          .catch((error) => toast(`Keys were lost: ${error.rawMessage}`, "bad"));
      return target;
    });
  });

  const size = () => ({ rows: screen.rows, columns: screen.cols });
  const known = await all(
    calls.list(stub.listProcesses, { sandboxId }, (page) => page.processes, { signal }),
  );
  const process =
    known.find(({ id, state }) => id.startsWith(PREFIX) && state === pb.Process_State.RUNNING) ??
    (await calls.unary(
      stub.startProcess,
      { sandboxId, process: { id: PREFIX + newId(), terminal: size() } },
      { signal },
    ));
  const target = { sandboxId, processId: process.id };
  onStart(process.id);
  started(target);
  replaying = process.outputEnd > 0;

  // A failure shows in the output's stream.
  const resize = () =>
    calls.unary(stub.resizeProcess, { ...target, terminal: size() }, { signal }).catch(() => {});
  screen.onResize(resize);
  resize();

  const request = { ...target, offset: undefined as bigint | undefined };
  for await (const output of calls.resuming(stub.watchProcessOutput, request, { signal, heartbeats: true })) {
    for (const chunk of output.chunks) screen.write(chunk.data);
    await new Promise<void>((drawn) => screen.write("", drawn));
    request.offset = output.cursor;
    replaying &&= (output.cursor ?? 0n) < process.outputEnd;
    if (output.ended?.state === pb.Process_State.EXITED)
      return `The shell ended with code ${output.ended.exitCode}.`;
  }
  return "The shell has ended.";
}

/** xterm.js makes `<style>` elements and attributes, which the page's policy forbids. It allows the CSS object model. */
function withoutInlineStyles(): () => void {
  const create = document.createElement.bind(document);
  function createElement(tag: string) {
    if (tag === "style") return styleStandIn();
    const element = create(tag);
    if (tag === "span") element.setAttribute = setSpanAttribute;
    return element;
  }
  Object.assign(document, { createElement });
  return () => {
    Reflect.deleteProperty(document, "createElement");
    document.adoptedStyleSheets = [];
  };
}

function setSpanAttribute(this: HTMLElement, name: string, value: string): void {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

function styleStandIn(): HTMLElement {
  const sheet = new CSSStyleSheet();
  document.adoptedStyleSheets.push(sheet);
  return Object.defineProperty(document.createElement("template"), "textContent", {
    set: (css) => sheet.replaceSync(css),
  });
}
