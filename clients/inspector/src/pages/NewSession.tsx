import { pb } from "@sandlot/client";
import type { ChangeEvent } from "react";
import { AgentFields } from "../parts/AgentFields";
import { Button, CopyCurl, Field, PageHeader } from "../parts/controls";
import { firstLine } from "../parts/format";
import { useAction, useKept, useLoaded } from "../parts/hooks";
import { go } from "../route";
import { all, calls, client } from "../server/connection";
import { asCurl } from "../server/curl";
import { draftKey } from "../session/Composer";

const { ASK, ALLOW, DENY } = pb.PermissionPolicy_Action;
const BLANK = {
  ...{ prompt: "", agent: "claude", endpoint: "", model: "", cwd: "", provider: "", action: String(ASK) },
  ...{ title: "", id: "", profile: "", mode: "", effort: "", systemPrompt: "", includeRaw: "" },
};

export function NewSession() {
  const [form, setForm] = useKept("new session", BLANK);
  const [act, busy] = useAction();
  const { value: agents = [] } = useLoaded((signal) => all(client.agents({ signal })));
  const { value: providers = [] } = useLoaded((signal) =>
    all(calls.list(calls.sandboxes.listProviders, {}, (page) => page.providers, { signal })),
  );
  const { value: profiles = [] } = useLoaded((signal) =>
    all(calls.list(calls.agents.listProfiles, {}, (page) => page.profiles, { signal })),
  );
  const provider = providers.find((each) => (form.provider ? each.id === form.provider : each.isDefault));
  const bind = (name: keyof typeof BLANK) => ({
    value: form[name],
    onChange: ({ target }: ChangeEvent<{ value: string }>) => setForm({ ...form, [name]: target.value }),
  });

  function settings() {
    const title = form.title.trim() || firstLine(form.prompt).slice(0, 60);
    const { agent, endpoint, model, profile } = form;
    return {
      ...(profile
        ? { profile }
        : { agent, endpoint, model, permissionPolicy: { defaultAction: Number(form.action) } }),
      id: form.id.trim(),
      cwd: form.cwd.trim(),
      sandbox: form.provider ? { provider: form.provider } : undefined,
      labels: title ? { title } : undefined,
      mode: Number(form.mode),
      effort: form.effort.trim(),
      systemPrompt: form.systemPrompt,
      includeRaw: !!form.includeRaw,
    };
  }

  async function create() {
    const session = await client.createSession(settings());
    setForm({ ...form, prompt: "", title: "", id: "" });
    try {
      if (form.prompt.trim()) await session.run(form.prompt);
    } catch (error) {
      sessionStorage.setItem(draftKey(session.id), JSON.stringify(form.prompt));
      throw error;
    } finally {
      go("sessions", session.id);
    }
  }

  return (
    <>
      <PageHeader>
        <h1>New session</h1>
      </PageHeader>
      <form
        className="page"
        onSubmit={(event) => {
          event.preventDefault();
          if (!busy) act(create);
        }}
        onKeyDown={(event) =>
          event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit()
        }
      >
        <Field
          label="First prompt"
          hint={
            form.endpoint === "scripted"
              ? "The scripted model follows lines such as SAY hello, RUN ls and ASK."
              : ""
          }
        >
          <textarea
            rows={4}
            placeholder="What should the agent do? You can also leave this for later."
            {...bind("prompt")}
          />
        </Field>
        {profiles.length > 0 && (
          <Field label="Profile" hint={profiles.find(({ id }) => id === form.profile)?.description}>
            <select {...bind("profile")}>
              <option value="">None</option>
              {profiles.map(({ id }) => (
                <option key={id}>{id}</option>
              ))}
            </select>
          </Field>
        )}
        <div className="fields">
          {!form.profile && (
            <AgentFields
              agents={agents}
              value={form}
              onChange={(choice) => setForm({ ...form, ...choice })}
            />
          )}
          <Field label="Workspace">
            <input placeholder="A new, empty folder" {...bind("cwd")} />
          </Field>
          <Field
            label="Sandbox"
            hint={provider && !provider.isolates ? `“${provider.id}” isolates nothing.` : ""}
          >
            <select {...bind("provider")}>
              <option value="">Default</option>
              {providers.map(({ id, available, allowed }) => (
                <option key={id} value={id} disabled={!available || !allowed}>
                  {id}
                  {!allowed ? " (not allowed)" : available ? "" : " (not set up)"}
                </option>
              ))}
            </select>
          </Field>
          {!form.profile && (
            <Field label="Permissions">
              <select {...bind("action")}>
                <option value={ASK}>Ask me</option>
                <option value={ALLOW}>Allow everything</option>
                <option value={DENY}>Deny everything</option>
              </select>
            </Field>
          )}
        </div>
        <details>
          <summary>More settings</summary>
          <div className="fields">
            <Field label="Title">
              <input placeholder="From the prompt" {...bind("title")} />
            </Field>
            <Field label="Id">
              <input placeholder="Made up" {...bind("id")} />
            </Field>
            <Field label="Mode">
              <select {...bind("mode")}>
                <option value="">Do the work</option>
                <option value={pb.Session_Mode.PLAN}>Plan first</option>
              </select>
            </Field>
            <Field label="Effort">
              <input placeholder="Default" {...bind("effort")} />
            </Field>
            <Field label="The agent’s native messages">
              <select {...bind("includeRaw")}>
                <option value="">Leave out</option>
                <option value="keep">Keep in events</option>
              </select>
            </Field>
          </div>
          <Field label="System prompt">
            <textarea rows={3} placeholder="Added to the agent’s own" {...bind("systemPrompt")} />
          </Field>
        </details>
        <div className="actions">
          <Button type="submit" className="primary" disabled={busy}>
            Start session
          </Button>
          <CopyCurl command={() => asCurl(pb.AgentService.method.createSession, { session: settings() })} />
        </div>
      </form>
    </>
  );
}
