import { toast } from "./Toast";

export async function copy(text: string, done = "Copied"): Promise<void> {
  try {
    await navigator.clipboard.writeText(text);
    toast(done);
  } catch {
    prompt("The browser keeps this page from the clipboard. Copy it from here:", text);
  }
}

export function save(content: Blob, name: string): void {
  // Without its own type, a stored page could not run as this origin even if it were opened.
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
