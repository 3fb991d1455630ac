import { Agents } from "./pages/Agents";
import { Commands } from "./pages/Commands";
import { Environments } from "./pages/Environments";
import { Inbox } from "./pages/Inbox";
import { NewSession } from "./pages/NewSession";
import { Project } from "./pages/Project";
import { Sidebar } from "./pages/Sidebar";
import { SignIn } from "./pages/SignIn";
import { Toast } from "./parts/Toast";
import { route } from "./route";
import { caller, may, onlySession } from "./server/caller";
import { status } from "./server/connection";
import { SessionPage } from "./session/SessionPage";

export function App() {
  const state = status.useValue();
  const known = caller.useValue();
  return (
    <>
      {state === "signed out" ? (
        <SignIn />
      ) : (
        <div className="app">
          {known && <Sidebar caller={known} />}
          <main>
            {state === "offline" && (
              <div className="banner" role="status">
                The server is out of reach. Reconnecting…
              </div>
            )}
            {known && <Page />}
          </main>
        </div>
      )}
      <Toast />
    </>
  );
}

function Page() {
  const [page, id, tab = "transcript", path = ""] = route.useValue();
  if (page === "sessions" && id) return <SessionPage key={id} id={id} tab={tab} path={path} />;
  if (page === "agents") return <Agents />;
  if (page === "commands") return <Commands />;
  const only = onlySession();
  if (only) return <SessionPage key={only} id={only} tab={tab} path={path} />;
  if (page === "environments") return <Environments />;
  if (page === "project") return <Project />;
  return page === "inbox" || !may("develop") ? <Inbox /> : <NewSession />;
}
