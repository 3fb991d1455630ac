import { createRoot } from "react-dom/client";
import { App } from "./App";
import { pollSessions } from "./server/sessions";
import { onSignInElsewhere } from "./server/token";
import "./styles/base.css";
import "./styles/controls.css";
import "./styles/layout.css";
import "./styles/transcript.css";
import "./styles/dock.css";
import "./styles/tabs.css";

onSignInElsewhere(() => location.reload());
pollSessions();
createRoot(document.getElementById("root") as HTMLElement).render(<App />);
