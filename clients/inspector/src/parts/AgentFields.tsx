import type { pb } from "@sandlot/client";
import { useId } from "react";
import { Field } from "./controls";

const BUILT_IN_ENDPOINTS = ["scripted", "anthropic", "openai", "google", "ollama"];

export interface AgentChoice {
  agent: string;
  endpoint: string;
  model: string;
}

interface Props {
  agents: pb.Agent[];
  value: AgentChoice;
  onChange: (value: AgentChoice) => void;
}

export function AgentFields({ agents, value, onChange }: Props) {
  const listId = useId();
  const agent = agents.find(({ id }) => id === value.agent);
  const keyless = !value.endpoint && agent?.apis.length && !agent.credentialsPresent;
  // The scripted model serves every agent that takes an endpoint; another may not.
  const endpointFor = (id: string) =>
    value.endpoint === "scripted" && agents.find((each) => each.id === id)?.apis.length ? "scripted" : "";
  return (
    <>
      <Field label="Agent" hint={agent && !agent.installed ? "It is installed on first use." : ""}>
        <select
          value={value.agent}
          onChange={({ target }) =>
            onChange({ agent: target.value, endpoint: endpointFor(target.value), model: "" })
          }
        >
          {agents.map(({ id, title, error }) => (
            <option key={id} value={id} disabled={!!error}>
              {title}
            </option>
          ))}
        </select>
      </Field>
      <Field
        label="Endpoint"
        hint={
          !!keyless && (
            <>
              The server has no key for it.{" "}
              <button
                type="button"
                className="link"
                onClick={() => onChange({ ...value, endpoint: "scripted" })}
              >
                Try the scripted model
              </button>
            </>
          )
        }
      >
        <input
          list={listId}
          placeholder={agent?.defaultEndpoint || "The agent’s own"}
          value={value.endpoint}
          onChange={({ target }) => onChange({ ...value, endpoint: target.value.trim() })}
        />
      </Field>
      <datalist id={listId}>
        {BUILT_IN_ENDPOINTS.map((name) => (
          <option key={name} value={name} />
        ))}
      </datalist>
      <Field label="Model">
        <input
          placeholder="Default"
          value={value.model}
          onChange={({ target }) => onChange({ ...value, model: target.value.trim() })}
        />
      </Field>
    </>
  );
}
