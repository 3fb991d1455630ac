/** Where the page is, kept in the fragment so that a reload and the back button work. */

import { observable } from "./server/observable";
import { isSignInLink } from "./server/token";

export function read(): string[] {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

export const route = observable(read());
export const href = (...steps: string[]) => `#/${steps.map(encodeURIComponent).join("/")}`;

export function go(...steps: string[]): void {
  location.hash = href(...steps);
}

addEventListener("hashchange", () => (isSignInLink() ? location.reload() : route.set(read())));
