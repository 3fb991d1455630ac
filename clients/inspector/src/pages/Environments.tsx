import { pb } from "@sandlot/client";
import { Plus } from "lucide-react";
import { useState } from "react";
import { Code } from "../parts/Code";
import { Button, Dialog, Empty, Field, PageHeader } from "../parts/controls";
import { ago, ms, words } from "../parts/format";
import { useAction, useLoaded, useNow } from "../parts/hooks";
import { may } from "../server/caller";
import { all, client } from "../server/connection";
import { observable } from "../server/observable";

const { RUNNING, SUCCEEDED } = pb.Build_State;
const KEPT_CHARS = 200_000;
const POLL_MS = 2000;

/** The output of the builds that this tab runs. Leaving the view must not end them. */
const building = observable<Record<string, string>>({});

async function build(id: string): Promise<void> {
  const add = (text: string) =>
    building.set({ ...building.get(), [id]: ((building.get()[id] ?? "") + text).slice(-KEPT_CHARS) });
  add("");
  try {
    await client.buildEnvironment(id, { onOutput: add });
  } finally {
    const { [id]: _, ...others } = building.get();
    building.set(others);
  }
}

export function Environments() {
  const [edited, setEdited] = useState<Partial<pb.Environment>>();
  const [doomed, setDoomed] = useState("");
  const outputs = building.useValue();
  // A session's creation, or someone else, may start a build too.
  const { value: environments, error } = useLoaded(
    (signal) => all(client.environments({ signal })),
    `${Math.floor(useNow(true) / POLL_MS)} ${Object.keys(outputs)} ${!edited} ${doomed}`,
  );
  return (
    <>
      <PageHeader>
        <h1>Environments</h1>
        {may("manage") && (
          <Button className="push" icon={Plus} onClick={() => setEdited({})}>
            New environment
          </Button>
        )}
      </PageHeader>
      {error && <Empty title={error.message} />}
      {environments?.length === 0 && (
        <Empty title="No environments yet">
          <p>An environment is a repository and its set-up, built once, from which sessions start.</p>
          {!may("manage") && (
            <p>
              To make one here, sign in with an admin’s key or <code>sandlot ui --admin</code>.
            </p>
          )}
        </Empty>
      )}
      {!!environments?.length && (
        <div className="page">
          {environments.map((each) => (
            <Card
              key={each.id}
              of={each}
              output={outputs[each.id]}
              edit={() => setEdited(each)}
              erase={() => setDoomed(each.id)}
            />
          ))}
        </div>
      )}
      {edited && <Edit of={edited} close={() => setEdited(undefined)} />}
      {doomed && (
        <Dialog
          title={`Delete ${doomed}?`}
          danger
          onClose={() => setDoomed("")}
          confirm={["Delete", () => client.deleteEnvironment(doomed)]}
        >
          <p>Its builds go with it. Sessions that have their workspace keep it.</p>
        </Dialog>
      )}
    </>
  );
}

function Card({
  of,
  output,
  edit,
  erase,
}: {
  of: pb.Environment;
  output?: string;
  edit: () => void;
  erase: () => void;
}) {
  const [act] = useAction();
  const latest = of.latestBuild;
  const running = output !== undefined || latest?.state === RUNNING;
  const facts = latest && [
    words(pb.Build_State[latest.state]),
    latest.commit.slice(0, 12),
    ago(ms(latest.updateTime)),
  ];
  const text = output ?? latest?.output;
  return (
    <article className="card" aria-label={of.id}>
      <div className="actions">
        <h2>{of.id}</h2>
        <span
          className={`tag push ${running || !latest ? "" : latest.state === SUCCEEDED ? "good" : "bad"}`}
          role="status"
        >
          {running ? "Building" : (facts?.filter(Boolean).join(" · ") ?? "Not built")}
        </span>
      </div>
      <small>
        {[of.gitUrl, of.ref, of.fromConfig && "from the config file"].filter(Boolean).join(" · ")}
      </small>
      {of.setup && <Code text={of.setup} lines={8} />}
      {!running && latest?.error && <p className="bad">{latest.error}</p>}
      {text && (
        <section aria-label={`Output of ${of.id}`}>
          <Code text={text} lines={24} />
        </section>
      )}
      {may("manage") && (
        <div className="actions">
          <Button disabled={running} onClick={() => act(() => build(of.id))}>
            Build
          </Button>
          {running && <Button onClick={() => act(() => client.cancelBuild(of.id))}>Cancel the build</Button>}
          {!of.fromConfig && (
            <>
              <Button className="quiet push" onClick={edit}>
                Edit
              </Button>
              <Button className="quiet" onClick={erase}>
                Delete
              </Button>
            </>
          )}
        </div>
      )}
    </article>
  );
}

function Edit({ of, close }: { of: Partial<pb.Environment>; close: () => void }) {
  function save(form: FormData) {
    const text = (name: string) => String(form.get(name)).replaceAll("\r\n", "\n").trim();
    const fields = { gitUrl: text("gitUrl"), ref: text("ref"), setup: text("setup") };
    return of.id
      ? client.updateEnvironment(of.id, fields)
      : client.createEnvironment({ id: text("id"), ...fields });
  }
  return (
    <Dialog title={of.id ?? "New environment"} onClose={close} confirm={["Save", save]}>
      {!of.id && (
        <Field label="Name">
          <input name="id" required />
        </Field>
      )}
      <Field label="Git address">
        <input name="gitUrl" defaultValue={of.gitUrl} required />
      </Field>
      <Field label="Branch, tag or commit">
        <input name="ref" defaultValue={of.ref} placeholder="The default branch" />
      </Field>
      <Field label="Set-up script">
        <textarea name="setup" rows={4} defaultValue={of.setup} placeholder="npm ci" />
      </Field>
    </Dialog>
  );
}
