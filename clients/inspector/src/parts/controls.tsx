import { pb } from "@sandlot/client";
import { Copy, Ellipsis, type LucideIcon, Menu as MenuIcon } from "lucide-react";
import { type ComponentProps, type ReactNode, useEffect, useId, useRef } from "react";
import { observable } from "../server/observable";
import { copy } from "./browser";
import { words } from "./format";
import { useAction } from "./hooks";

type ButtonProps = ComponentProps<"button"> & { icon?: LucideIcon; hotkey?: string };

/** With a `title` and no children, it shows only its icon. */
export function Button({ icon: Icon, hotkey, children, className = "", ...rest }: ButtonProps) {
  const bare = !children;
  return (
    <button
      type="button"
      className={`${className} ${bare ? "icon" : ""}`}
      aria-label={bare ? rest.title : undefined}
      aria-keyshortcuts={hotkey}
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
    <Button className="quiet" icon={Copy} onClick={() => copy(command())}>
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
  const state = pb.Session_State[session.state];
  return <span className={`dot ${session.error ? "failed" : state?.toLowerCase()}`} title={words(state)} />;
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
  return (
    <header className="page-header">
      <Button className="phone-only" icon={MenuIcon} title="Sessions" onClick={() => drawerOpen.set(true)} />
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
  children: ReactNode;
}

export function Dialog({ title, onClose, confirm, danger, children }: DialogProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [act, busy] = useAction();
  useEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} onClose={onClose} aria-label={title}>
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
            <Button type="submit" className={danger ? "danger" : "primary"} disabled={busy}>
              {confirm[0]}
            </Button>
          )}
        </div>
      </form>
    </dialog>
  );
}
