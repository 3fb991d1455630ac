/** A browser opens six connections to a host for all its tabs together, so a hidden tab gives its own up. */
export function whileVisible(follow: (signal: AbortSignal) => unknown): () => void {
  let watching = new AbortController();
  function restart() {
    watching.abort();
    watching = new AbortController();
    if (!document.hidden) follow(watching.signal);
  }
  restart();
  document.addEventListener("visibilitychange", restart);
  return () => {
    document.removeEventListener("visibilitychange", restart);
    watching.abort();
  };
}
