/** The token or key that signs in. A link has it in the fragment, which browsers send to no server. */

const KEY = "sandlot.token";

export const token = () => localStorage.getItem(KEY) ?? "";
export const isSignInLink = () => location.hash.startsWith("#token=");

/** Keeps it, unless the server refuses it. The main token is never kept. */
export async function signIn(given: string): Promise<void> {
  if (!/^(scoped\.|slk_)[\w.-]+$/.test(given)) {
    throw new Error("That is no key: one starts with slk_. The server’s main token does not sign in here.");
  }
  const response = await fetch("/v1/caller", { headers: { authorization: `Bearer ${given}` } }).catch(
    () => {},
  );
  if (response?.status === 401) throw new Error("It has expired, or has been revoked. Ask for a new one.");
  localStorage.setItem(KEY, given);
}

/** Takes the token out of the address bar. A link that is refused leaves the present sign-in as it is. */
export async function signInFromLink(): Promise<void> {
  const fields = new URLSearchParams(location.hash.slice(1));
  const session = fields.get("session");
  history.replaceState(null, "", session ? `#/sessions/${encodeURIComponent(session)}` : "#/");
  await signIn(fields.get("token") ?? "");
}

export function signOut(): void {
  localStorage.removeItem(KEY);
  location.reload();
}

export function onSignInElsewhere(changed: () => void): void {
  addEventListener("storage", (event) => event.key === KEY && changed());
}
