import { X } from "lucide-react";
import { observable } from "../server/observable";

const shown = observable<{ text: string; tone: string } | undefined>(undefined);

export const dismissToast = () => shown.set(undefined);

/** A failure stays until it is dismissed or replaced, or the next command begins. */
export function toast(text: string, tone: "good" | "bad" = "good"): void {
  const message = { text, tone };
  shown.set(message);
  if (tone === "good") setTimeout(() => shown.get() === message && shown.set(undefined), 3000);
}

export function Toast() {
  const message = shown.useValue();
  if (!message) return null;
  return (
    // As a popover it shows above an open dialog.
    <div className={`toast ${message.tone}`} role="alert" popover="manual" ref={(box) => box?.showPopover()}>
      <span>{message.text}</span>
      <button type="button" className="icon" aria-label="Dismiss" onClick={dismissToast}>
        <X />
      </button>
    </div>
  );
}
