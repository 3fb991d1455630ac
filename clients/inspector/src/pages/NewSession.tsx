import { pb } from "@sandlot/client";
import { type ChangeEvent, useState } from "react";
import { AgentFields } from "../parts/AgentFields";
import { Button, CopyCurl, Field, PageHeader } from "../parts/controls";
import { firstLine } from "../parts/format";
import { useAction, useKept, useLoaded } from "../parts/hooks";
import { given as givenVariables, Variables } from "../parts/Variables";
import { go } from "../route";
import { all, calls, client } from "../server/connection";
import { asCurl } from "../server/curl";
import { draftKey, variablesKey } from "../session/Composer";
import { Import } from "./Import";

const { ASK, ALLOW, DENY } = pb.PermissionPolicy_Action;
const { DEFAULT, PLAN } = pb.Session_Mode;
const BLANK = {
  ...{ prompt: "", agent: "claude", endpoint: "", model: "", cwd: "", provider: "", action: String(ASK) },
  ...{ environment: "", ref: "" },
  ...{ title: "", id: "", profile: "", mode: "", effort: "", systemPrompt: "", includeRaw: "" },
};

export function NewSession() {
  const [form, setForm] = useKept("new session", BLANK);
  const [variables, setVariables] = useKept<Record<string, string>>("new session variables", {});
  const [importing, setImporting] = useState(false);
  const [act, busy] = useAction();
  const { value: environments } = useLoaded((signal) => all(client.environments({ signal })));
  const { value: agents = [] } = useLoaded((signal) => all(client.agents({ signal })));
  const { value: providers = [] } = useLoaded((signal) =>
    all(calls.list(calls.sandboxes.listProviders, {}, (page) => page.providers, { signal })),
  );
  const { value: profiles, error: noProfiles } = useLoaded((signal) =>
    all(calls.list(calls.agents.listProfiles, {}, (page) => page.profiles, { signal })),
  );
  // The form is kept, so it may name a profile that the server no longer has.
  const profile = profiles?.find(({ id }) => id === form.profile);
  const environment = environments?.find(({ id }) => id === form.environment);
  const blocked =
    busy || (!!form.environment && !environments) || (!!form.profile && !profiles && !noProfiles);
  const given = profile?.session;
  const providerId = form.provider || given?.sandbox?.provider;
  const provider = providers.find((each) =>
    providerId ? each.id === providerId : each.isDefault && !given?.sandboxId,
  );
  // What was kept from the last session must not apply unseen.
  const [unfolded] = useState(
    () =>
      Number(form.mode) === PLAN ||
      !!(form.title || form.id || form.effort || form.systemPrompt || form.includeRaw),
  );
  const bind = (name: keyof typeof BLANK) => ({
    value: form[name],
    onChange: ({ target }: ChangeEvent<{ value: string }>) => setForm({ ...form, [name]: target.value }),
  });

  function settings() {
    const title = form.title.trim() || firstLine(form.prompt).slice(0, 60);
    const { agent, endpoint, model } = form;
    return {
      profile: profile?.id,
      ...(!given?.agent && { agent, endpoint, model }),
      permissionPolicy: given?.permissionPolicy ? undefined : { defaultAction: Number(form.action) },
      id: form.id.trim(),
      ...(environment ? { environment: environment.id, ref: form.ref.trim() } : { cwd: form.cwd.trim() }),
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
    sessionStorage.setItem(variablesKey(session.id), JSON.stringify(variables));
    try {
      if (form.prompt.trim())
        await session.run(form.prompt, { variables: givenVariables(profile?.variables ?? [], variables) });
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
        <Button className="push" onClick={() => setImporting(true)}>
          Import an archive
        </Button>
      </PageHeader>
      {importing && <Import close={() => setImporting(false)} />}
      <form
        className="page"
        onSubmit={(event) => {
          event.preventDefault();
          if (!blocked) act(create);
        }}
        onKeyDown={(event) =>
          event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit()
        }
      >
        <Field
          label="First prompt"
          hint={
            (given?.agent ? given : form).endpoint === "scripted"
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
        {!!profiles?.length && (
          <Field label="Profile" hint={profile?.description}>
            <select {...bind("profile")}>
              <option value="">None</option>
              {profiles.map(({ id }) => (
                <option key={id}>{id}</option>
              ))}
            </select>
          </Field>
        )}
        <Variables names={profile?.variables ?? []} values={variables} onChange={setVariables} />
        <div className="fields">
          {!given?.agent && (
            <AgentFields
              agents={agents}
              value={form}
              onChange={(choice) => setForm({ ...form, ...choice })}
            />
          )}
          {!!environments?.length && (
            <Field label="Environment" hint={environment?.gitUrl}>
              <select {...bind("environment")}>
                <option value="">{given?.environment ? "The profile’s" : "None"}</option>
                {environments.map(({ id }) => (
                  <option key={id}>{id}</option>
                ))}
              </select>
            </Field>
          )}
          {environment ? (
            <Field label="Branch, tag or commit">
              <input placeholder={environment.ref || "The default branch"} {...bind("ref")} />
            </Field>
          ) : (
            <Field label="Workspace">
              <input
                placeholder={given?.cwd || given?.environment || "A new, empty folder"}
                {...bind("cwd")}
              />
            </Field>
          )}
          <Field
            label="Sandbox"
            hint={provider && !provider.isolates ? `“${provider.id}” isolates nothing.` : ""}
          >
            <select {...bind("provider")}>
              <option value="">{given?.sandbox || given?.sandboxId ? "The profile’s" : "Default"}</option>
              {providers.map(({ id, available, allowed }) => (
                <option key={id} value={id} disabled={!available || !allowed}>
                  {id}
                  {!allowed ? " (not allowed)" : available ? "" : " (not set up)"}
                </option>
              ))}
            </select>
          </Field>
          {!given?.permissionPolicy && (
            <Field label="Permissions">
              <select {...bind("action")}>
                <option value={ASK}>Ask me</option>
                <option value={ALLOW}>Allow everything</option>
                <option value={DENY}>Deny everything</option>
              </select>
            </Field>
          )}
        </div>
        <details open={unfolded}>
          <summary>More settings</summary>
          <div className="fields">
            <Field label="Title">
              <input placeholder="From the prompt" {...bind("title")} />
            </Field>
            <Field label="Id">
              <input placeholder="Made up" {...bind("id")} />
            </Field>
            <Field label="Mode">
              <select {...bind("mode")} value={form.mode || given?.mode || DEFAULT}>
                <option value={DEFAULT}>Do the work</option>
                <option value={PLAN}>Plan first</option>
              </select>
            </Field>
            <Field label="Effort">
              <input placeholder={given?.effort || "Default"} {...bind("effort")} />
            </Field>
            <Field label="The agent’s native messages">
              <select {...bind("includeRaw")}>
                <option value="">Leave out</option>
                <option value="keep">Keep in events</option>
              </select>
            </Field>
          </div>
          <Field label="System prompt">
            <textarea
              rows={3}
              placeholder={given?.systemPrompt || "Added to the agent’s own"}
              {...bind("systemPrompt")}
            />
          </Field>
        </details>
        <div className="actions">
          <Button type="submit" className="primary" disabled={blocked}>
            Start session
          </Button>
          <CopyCurl command={() => asCurl(pb.AgentService.method.createSession, { session: settings() })} />
        </div>
      </form>
    </>
  );
}
