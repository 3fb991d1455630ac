import { pb } from "@sandlot/client";
import { Check, Download } from "lucide-react";
import { useState } from "react";
import { Button, Empty, PageHeader } from "../parts/controls";
import { words } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { may } from "../server/caller";
import { all, client } from "../server/connection";

const { NATIVE, EMULATED } = pb.Agent_Support;

export function Agents() {
  const { value: agents, error } = useLoaded((signal) => all(client.agents({ signal })));
  return (
    <>
      <PageHeader>
        <h1>Agents</h1>
      </PageHeader>
      {error && <Empty title={error.message} />}
      {agents && (
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it is scrolled by keyboard
        <div className="page wide" tabIndex={0}>
          <div className="cards">
            {agents.map((agent) => (
              <AgentCard key={agent.id} listed={agent} />
            ))}
          </div>
          <Features agents={agents} />
        </div>
      )}
    </>
  );
}

function AgentCard({ listed }: { listed: pb.Agent }) {
  const [agent, setAgent] = useState(listed);
  const [progress, setProgress] = useState("");
  const [failure, setFailure] = useState(listed.error);

  async function install() {
    setFailure("");
    setProgress("Starting");
    try {
      setAgent(await client.installAgent(agent.id, { onProgress: setProgress }));
    } catch (error) {
      setFailure((error as Error).message);
    }
    setProgress("");
  }

  return (
    <article className="card" aria-label={agent.title}>
      <div className="actions">
        <h2>{agent.title}</h2>
        <code className="muted push">{agent.id}</code>
      </div>
      <div className="actions">
        <span className={agent.installed ? "tag good" : "tag"}>
          {agent.installed ? `Installed ${agent.installedVersion}` : "Not installed"}
        </span>
        {agent.credentialsPresent ? (
          <span className="tag good">Key found</span>
        ) : (
          <span className="tag">No key</span>
        )}
        {!agent.verified && (
          <span className="tag" title="Sandlot's tests run no whole turn on this program">
            Unverified
          </span>
        )}
      </div>
      {agent.note && <small>{agent.note}</small>}
      {failure && <small className="bad">{failure}</small>}
      {progress ? (
        <div role="status">
          <progress />
          <small>{progress}</small>
        </div>
      ) : (
        !agent.installed &&
        may("develop") &&
        agent.version &&
        may("develop") && (
          <Button icon={Download} onClick={install}>
            Install {agent.version}
          </Button>
        )
      )}
    </article>
  );
}

function Features({ agents }: { agents: pb.Agent[] }) {
  const features = [...new Set(agents.flatMap((agent) => Object.keys(agent.features)))].sort();
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it is scrolled by keyboard
    <section className="features" aria-label="Features" tabIndex={0}>
      <table>
        <thead>
          <tr>
            <th>Feature</th>
            {agents.map((agent) => (
              <th key={agent.id}>{agent.id}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {features.map((feature) => (
            <tr key={feature}>
              <th scope="row">{words(feature).replace(/mcp|http/gi, (name) => name.toUpperCase())}</th>
              {agents.map(({ id, features }) => (
                <td key={id}>
                  {features[feature] === NATIVE ? (
                    <Check className="good" aria-label="Native" />
                  ) : features[feature] === EMULATED ? (
                    <small title="Emulated on top of the agent">by Sandlot</small>
                  ) : (
                    <small title="Unsupported">–</small>
                  )}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </section>
  );
}
