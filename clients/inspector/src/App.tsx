import { Agents } from "./pages/Agents";
import { Commands } from "./pages/Commands";
import { NewSession } from "./pages/NewSession";
import { Sidebar } from "./pages/Sidebar";
import { SignIn } from "./pages/SignIn";
import { Toast } from "./parts/Toast";
import { route } from "./route";
import { status } from "./server/connection";
import { onlySession } from "./server/token";
import { SessionPage } from "./session/SessionPage";

export function App() {
  const state = status.useValue();
  if (state === "signed out") return <SignIn />;
  return (
    <div className="app">
      <Sidebar />
      <main>
        {state === "offline" && (
          <div className="banner" role="status">
            The server is out of reach. Reconnecting…
          </div>
        )}
        <Page />
      </main>
      <Toast />
    </div>
  );
}

function Page() {
  const [page, id, tab = "transcript", path = ""] = route.useValue();
  if (page === "sessions" && id) return <SessionPage key={id} id={id} tab={tab} path={path} />;
  if (page === "agents") return <Agents />;
  if (page === "commands") return <Commands />;
  const only = onlySession();
  return only ? <SessionPage key={only} id={only} tab={tab} path={path} /> : <NewSession />;
}
