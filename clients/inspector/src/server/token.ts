/** The scoped token from a sign-in link. It is in the fragment, which browsers send to no server. */

const KEY = "sandlot.token";
const SESSION_KEY = "sandlot.session";

export const token = () => localStorage.getItem(KEY) ?? "";
/** The one session that the token is for, if it is for only one. */
export const onlySession = () => localStorage.getItem(SESSION_KEY) ?? "";

/** Takes the token out of the address bar. Says whether there was one. The main token is never kept. */
export function signInFromAddress(): boolean {
  if (!location.hash.startsWith("#token=")) return false;
  const fields = new URLSearchParams(location.hash.slice(1));
  const [given, session] = [fields.get("token") ?? "", fields.get("session")];
  history.replaceState(null, "", session ? `#/sessions/${encodeURIComponent(session)}` : "#/");
  if (/^scoped\.[\w.-]+$/.test(given)) {
    localStorage.setItem(SESSION_KEY, session ?? "");
    localStorage.setItem(KEY, given);
  }
  return true;
}

export function signOut(): void {
  localStorage.removeItem(SESSION_KEY);
  localStorage.removeItem(KEY);
  location.reload();
}

export function onSignInElsewhere(changed: () => void): void {
  addEventListener("storage", (event) => event.key === KEY && changed());
}
