import { pb } from "@sandlot/client";
import { Copy, Ellipsis, type LucideIcon, Menu as MenuIcon } from "lucide-react";
import { type ComponentProps, type ReactNode, useEffect, useId, useRef } from "react";
import { observable } from "../server/observable";
import { sessions, stateOf } from "../server/sessions";
import { copy } from "./browser";
import { words } from "./format";
import { useAction } from "./hooks";

type ButtonProps = ComponentProps<"button"> & { icon?: LucideIcon; hotkey?: string };

/** With a `title` and no children, it shows only its icon. A double click counts once, whatever its second half hits. */
export function Button({ icon: Icon, hotkey, children, className = "", onClick, ...rest }: ButtonProps) {
  const bare = !children;
  return (
    <button
      type="button"
      className={`${className} ${bare ? "icon" : ""}`}
      aria-label={bare ? rest.title : undefined}
      aria-keyshortcuts={hotkey}
      onClick={(event) => (event.detail > 1 ? event.preventDefault() : onClick?.(event))}
      {...rest}
    >
      {Icon && <Icon />}
      {children}
      {hotkey && <kbd aria-hidden>{hotkey}</kbd>}
    </button>
  );
}

export function CopyCurl({ command }: { command: () => string }) {
  return (
    <Button
      className="quiet"
      icon={Copy}
      onClick={() => copy(command(), "Copied. Set SANDLOT_TOKEN before you run it.")}
    >
      Copy as curl
    </Button>
  );
}

export function Field({ label, hint, children }: { label: string; hint?: ReactNode; children: ReactNode }) {
  return (
    <div className="field">
      {/* biome-ignore lint/a11y/noLabelWithoutControl: the control is the child */}
      <label>
        <span>{label}</span>
        {children}
      </label>
      {hint && <small>{hint}</small>}
    </div>
  );
}

export function StateDot({ session }: { session: pb.Session }) {
  const state = stateOf(session);
  return <span className={`dot ${state?.toLowerCase()}`} title={words(state)} />;
}

export function Empty({ title, children }: { title: string; children?: ReactNode }) {
  return (
    <div className="empty">
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export const drawerOpen = observable(false);

export function PageHeader({ children }: { children: ReactNode }) {
  const waiting = sessions.useValue()?.filter(({ state }) => state === pb.Session_State.WAITING).length;
  return (
    <header className="page-header">
      <span className="phone-only">
        <Button icon={MenuIcon} title="Sessions" onClick={() => drawerOpen.set(true)} />
        {!!waiting && (
          <span className="badge" title="Sessions that need you">
            {waiting}
          </span>
        )}
      </span>
      {children}
    </header>
  );
}

type MenuItem = [text: string, icon: LucideIcon, choose: () => unknown];

export function Menu({ label, items }: { label: string; items: (MenuItem | false)[] }) {
  const id = useId();
  return (
    <>
      <Button icon={Ellipsis} title={label} popoverTarget={id} />
      <div id={id} popover="auto" role="menu" className="menu">
        {items
          .filter((item) => item !== false)
          .map(([text, icon, choose]) => (
            <Button
              key={text}
              role="menuitem"
              icon={icon}
              popoverTarget={id}
              popoverTargetAction="hide"
              onClick={choose}
            >
              {text}
            </Button>
          ))}
      </div>
    </>
  );
}

interface DialogProps {
  title: string;
  onClose: () => void;
  /** The button's text and its command. The dialog stays open if that fails. */
  confirm?: [string, (form: FormData) => Promise<unknown>];
  danger?: boolean;
  /** What is to be confirmed cannot be seen yet. */
  blocked?: boolean;
  wide?: boolean;
  children: ReactNode;
}

export function Dialog({ title, onClose, confirm, danger, blocked, wide, children }: DialogProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [act, busy] = useAction();
  useEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} className={wide ? "wide" : ""} onClose={onClose} aria-label={title}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          const form = new FormData(event.currentTarget);
          act(async () => {
            await confirm?.[1](form);
            dialog.current?.close();
          });
        }}
      >
        <h2>{title}</h2>
        {children}
        <div className="actions end">
          <Button onClick={() => dialog.current?.close()}>{confirm ? "Cancel" : "Close"}</Button>
          {confirm && (
            <Button type="submit" className={danger ? "danger" : "primary"} disabled={busy || blocked}>
              {confirm[0]}
            </Button>
          )}
        </div>
      </form>
    </dialog>
  );
}
