import { pb } from "@sandlot/client";
import { PageHeader } from "../parts/controls";
import { dollars, words } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Table } from "../parts/Table";
import { caller, may } from "../server/caller";
import { all, calls } from "../server/connection";
import { Keys } from "./Keys";
import { Spend } from "./Spend";

const listed = (names: string[]) => names.join(", ") || "Default";

export function Project() {
  const own = caller.get()?.project;
  const { value: projects = [] } = useLoaded((signal) =>
    all(calls.list(calls.projects.listProjects, {}, (page) => page.projects, { signal })),
  );
  return (
    <>
      <PageHeader>
        <h1>Project {own}</h1>
      </PageHeader>
      <div className="page wide">
        <Spend budgetUsd={projects.find(({ id }) => id === own)?.monthlyBudget?.maxCostUsd} />
        <h2>Limits</h2>
        <Table
          label="Limits"
          head={[
            "Project",
            "Each month",
            "Live agents",
            "Endpoints",
            "Sandboxes",
            "Networks",
            "Profiles",
            "Git",
          ]}
          rows={projects.map((project) => [
            project.id,
            dollars(project.monthlyBudget?.maxCostUsd),
            project.maxLiveAgents || "–",
            listed(project.endpoints),
            listed(project.providers),
            listed(project.networks.map((each) => words(pb.Sandbox_Network[each]))),
            listed(project.profiles),
            listed(project.git),
          ])}
        />
        <small>
          The server’s operator sets these, with <code>sandlot projects</code>.
        </small>
        {may("manage") ? (
          <Keys />
        ) : (
          <small>
            To manage keys, sign in with an admin’s key or <code>sandlot ui --admin</code>.
          </small>
        )}
      </div>
    </>
  );
}
