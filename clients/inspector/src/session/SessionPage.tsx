import { NotFound, pb } from "@sandlot/client";
import { lazy, Suspense } from "react";
import { Contained } from "../parts/Contained";
import { Empty, PageHeader } from "../parts/controls";
import { count, words } from "../parts/format";
import { useKeys, useLoaded } from "../parts/hooks";
import { go, href } from "../route";
import { may } from "../server/caller";
import { client } from "../server/connection";
import { type Live, useLive } from "../server/live";
import { Composer } from "./Composer";
import { CanFork, SessionContext } from "./context";
import { Events } from "./Events";
import { Files } from "./Files";
import { Header } from "./Header";
import { Requests } from "./requests/Requests";
import { SessionDialogs } from "./SessionDialogs";
import { Timeline } from "./Timeline";
import { TranscriptView } from "./TranscriptView";

const Terminal = lazy(() => import("./Terminal"));
const Changes = lazy(() => import("./changes/Changes"));

export function SessionPage({ id, tab, path }: { id: string; tab: string; path: string }) {
  const { live, progress, error } = useLive(id);
  const tabs = [
    "transcript",
    "changes",
    "timeline",
    "events",
    "files",
    ...(may("develop") ? ["terminal"] : []),
  ];
  const agentId = live?.info.agent;
  const { value: agent } = useLoaded(
    async (signal) => (agentId ? client.agent(agentId, { signal }) : undefined),
    agentId,
  );
  const canFork = !!agent && agent.features.fork !== pb.Agent_Support.UNSUPPORTED && may("develop");
  const move = (by: number) => go("sessions", id, tabs.at((tabs.indexOf(tab) + by) % tabs.length) ?? "");
  useKeys({ "[": () => move(-1), "]": () => move(1) });

  if (!live) {
    return (
      <>
        <PageHeader>
          <h1>{error && id}</h1>
        </PageHeader>
        {error && (
          <Empty title={error instanceof NotFound ? "This session is gone" : "This session cannot be shown"}>
            <p>{error.message}</p>
          </Empty>
        )}
        {progress !== undefined && (
          <Empty title="Loading the session">
            <progress value={progress} />
          </Empty>
        )}
      </>
    );
  }
  return (
    <SessionContext value={live.session}>
      <CanFork value={canFork}>
        <Header live={live} />
        <nav className="tabs" aria-label="Views">
          {tabs.map((name) => (
            <a key={name} href={href("sessions", id, name)} aria-current={name === tab ? "page" : undefined}>
              {words(name)}
              {name === "events" && <small>{count(live.events.length)}</small>}
            </a>
          ))}
        </nav>
        <Contained key={tab}>
          <Tab live={live} tab={tabs.includes(tab) ? tab : ""} path={path} />
        </Contained>
        <div className="dock">
          <Requests live={live} />
          {may("prompt") && !tabs.slice(1).includes(tab) && <Composer live={live} />}
        </div>
        <SessionDialogs live={live} />
      </CanFork>
    </SessionContext>
  );
}

function Tab({ live, tab, path }: { live: Live; tab: string; path: string }) {
  switch (tab) {
    case "changes":
      return (
        <Suspense>
          <Changes live={live} />
        </Suspense>
      );
    case "timeline":
      return <Timeline live={live} />;
    case "events":
      return <Events key={path} live={live} range={path} />;
    case "files":
      return <Files live={live} path={path} />;
    case "terminal":
      return (
        <Suspense>
          <Terminal sandboxId={live.info.sandboxId} />
        </Suspense>
      );
    default:
      return <TranscriptView live={live} />;
  }
}
