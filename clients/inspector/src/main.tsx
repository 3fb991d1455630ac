import { createRoot } from "react-dom/client";
import { App } from "./App";
import { toast } from "./parts/Toast";
import { read, route } from "./route";
import { loadCaller, may } from "./server/caller";
import { status } from "./server/connection";
import { followInbox } from "./server/inbox";
import { pollSessions } from "./server/sessions";
import { isSignInLink, onSignInElsewhere, signInFromLink, token } from "./server/token";
import "./styles/base.css";
import "./styles/controls.css";
import "./styles/layout.css";
import "./styles/transcript.css";
import "./styles/dock.css";
import "./styles/tabs.css";
import "./styles/changes.css";
import "./styles/tables.css";

async function start() {
  if (isSignInLink()) {
    await signInFromLink().catch((error) =>
      toast(
        `The link does not sign in. ${error.message}${token() && " Your earlier sign-in is kept."}`,
        "bad",
      ),
    );
    route.set(read());
  }
  createRoot(document.getElementById("root") as HTMLElement).render(<App />);
  await loadCaller();
  pollSessions();
  if (may("browse")) followInbox();
}

onSignInElsewhere(() => location.reload());
start().catch(() => status.set("signed out"));
