import { pb } from "@sandlot/client";
import {
  Bot,
  Boxes,
  ChartColumn,
  Inbox,
  Keyboard,
  LogOut,
  Plus,
  SquareTerminal,
  SunMoon,
} from "lucide-react";
import { Fragment, useEffect, useState } from "react";
import { Button, Dialog, drawerOpen, StateDot } from "../parts/controls";
import { ago, ms, words } from "../parts/format";
import { useKeys } from "../parts/hooks";
import { go, href, route } from "../route";
import { may } from "../server/caller";
import { inbox } from "../server/inbox";
import { NEWEST, sessions, stateOf, titleOf } from "../server/sessions";
import { signOut, token } from "../server/token";

const { WAITING, RUNNING, STARTING } = pb.Session_State;
const GROUPS = ["Needs you", "Working", "Recent"];
const KEYS = [
  ["J K", "Next and previous session"],
  ["W", "A session that needs you"],
  ["C", "New session"],
  ["I", "Inbox"],
  ["/", "Write a prompt"],
  ["Esc", "Leave the prompt, so that these keys work"],
  ["Y A N", "Allow once, allow for the session, deny"],
  ["1–9", "Pick an answer; Enter sends it"],
  ["[ ]", "Previous and next tab"],
];

const groupOf = ({ state }: pb.Session) =>
  state === WAITING ? 0 : state === RUNNING || state === STARTING ? 1 : 2;
// Working sessions would swap places at every event if they went by their latest.
const timeOf = (session: pb.Session) =>
  ms(groupOf(session) === 1 ? session.createTime : session.updateTime) ?? 0;

document.documentElement.style.colorScheme = localStorage.getItem("sandlot.theme") ?? "";

/** Flipping back to the system's theme follows the system again. */
function flipTheme() {
  const { style } = document.documentElement;
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  style.colorScheme = style.colorScheme === other ? "" : other;
  localStorage.setItem("sandlot.theme", style.colorScheme);
}

const RIGHTS: Record<number, string> = {
  [pb.Key_Role.VIEWER]: "Read-only",
  [pb.Key_Role.APPROVER]: "Reads and answers",
  [pb.Key_Role.DEVELOPER]: "Runs sessions",
  [pb.Key_Role.ADMIN]: "Admin",
};

export function Sidebar({ caller }: { caller: pb.Caller }) {
  const asks = inbox.useValue()?.length;
  const known = sessions.useValue();
  const [page, currentId] = route.useValue();
  const open = drawerOpen.useValue();
  const [filter, setFilter] = useState("");
  const [help, setHelp] = useState(false);

  const shown = (known ?? [])
    .filter((session) => searchable(session).includes(filter.trim().toLowerCase()))
    .sort((a, b) => groupOf(a) - groupOf(b) || timeOf(b) - timeOf(a));
  const waiting = (known ?? []).filter((session) => session.state === WAITING);
  const visit = (session?: pb.Session) => session && go("sessions", session.id);
  const at = shown.findIndex((session) => session.id === currentId);
  const close = () => drawerOpen.set(false);
  const link = (...steps: string[]) => ({
    href: href(...steps),
    onClick: close,
    "aria-current": steps[0] === page && steps[1] === currentId ? ("page" as const) : undefined,
  });

  useKeys({
    j: () => visit(shown[at + 1]),
    k: () => visit(shown[at - 1]),
    w: () => visit(waiting[(waiting.findIndex((session) => session.id === currentId) + 1) % waiting.length]),
    c: () => go("new"),
    i: () => go("inbox"),
    "?": () => setHelp(true),
    escape: open ? close : undefined,
  });
  useEffect(() => {
    document.title = waiting.length ? `(${waiting.length}) Needs you · Sandlot` : "Sandlot";
  }, [waiting.length]);

  return (
    <>
      {open && <button type="button" className="scrim" aria-label="Close the list" onClick={close} />}
      <aside className={open ? "sidebar open" : "sidebar"}>
        <div className="brand">
          <img src="icon.svg" alt="" width={24} height={24} />
          Sandlot
          {may("develop") && (
            <a className="button push" {...link("new")}>
              <Plus />
              New
            </a>
          )}
        </div>
        <input
          type="search"
          placeholder="Filter sessions"
          aria-label="Filter sessions"
          value={filter}
          onChange={(event) => setFilter(event.target.value)}
        />
        <nav aria-label="Sessions" className="sessions">
          {shown.map((session, at) => (
            <Fragment key={session.id}>
              {(at === 0 || groupOf(session) !== groupOf(shown[at - 1] ?? session)) && (
                <h2 className={groupOf(session) ? "" : "warn"}>{GROUPS[groupOf(session)]}</h2>
              )}
              <a {...link("sessions", session.id)}>
                <StateDot session={session} />
                <span className="title">{titleOf(session)}</span>
                <small>{ago(ms(session.updateTime))}</small>
                <small className="detail">
                  {session.parentSessionId && "↳ "}
                  {session.agent} · {words(stateOf(session))}
                </small>
              </a>
            </Fragment>
          ))}
          {known && !shown.length && <p className="muted">{filter ? "None matches." : "No sessions yet."}</p>}
          {known && known.length >= NEWEST && (
            <p className="muted">The newest {NEWEST}, and all that need you.</p>
          )}
        </nav>
        <nav aria-label="Server" className="pages">
          {may("browse") && (
            <>
              <a {...link("inbox")}>
                <Inbox /> Inbox {!!asks && <span className="badge push">{asks}</span>}
              </a>
              <a {...link("environments")}>
                <Boxes /> Environments
              </a>
              <a {...link("project")}>
                <ChartColumn /> Project and spend
              </a>
            </>
          )}
          <a {...link("agents")}>
            <Bot /> Agents
          </a>
          <a {...link("commands")}>
            <SquareTerminal /> API calls
          </a>
        </nav>
        <section className="caller" aria-label="Signed in">
          <strong className="clip">{caller.name}</strong>
          <small>
            {RIGHTS[caller.role]} · {caller.sessionId ? "one session" : `project ${caller.project}`}
          </small>
        </section>
        <div className="actions">
          <Button icon={SunMoon} title="Light or dark" onClick={flipTheme} />
          <Button icon={Keyboard} title="Keys" onClick={() => setHelp(true)} />
          {token() && <Button className="push" icon={LogOut} title="Sign out" onClick={signOut} />}
        </div>
      </aside>
      {help && (
        <Dialog title="Keys" onClose={() => setHelp(false)}>
          <dl className="keys">
            {KEYS.map(([keys = "", meaning]) => (
              <Fragment key={keys}>
                <dt>
                  {keys.split(" ").map((key) => (
                    <kbd key={key}>{key}</kbd>
                  ))}
                </dt>
                <dd>{meaning}</dd>
              </Fragment>
            ))}
          </dl>
        </Dialog>
      )}
    </>
  );
}

function searchable(session: pb.Session): string {
  const labels = Object.entries(session.labels).map((pair) => pair.join("="));
  return [session.id, session.agent, session.profile, session.model, session.cwd, ...labels]
    .join(" ")
    .toLowerCase();
}
