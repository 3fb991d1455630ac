import { Code } from "../parts/Code";
import { Empty, PageHeader } from "../parts/controls";
import { clock } from "../parts/format";
import { commands } from "../server/connection";

export function Commands() {
  const made = commands.useValue();
  return (
    <>
      <PageHeader>
        <h1>API calls</h1>
        <a className="push" href="/openapi.json" target="_blank" rel="noopener">
          OpenAPI
        </a>
      </PageHeader>
      {made.length ? (
        <div className="page">
          <p className="muted">
            Each command that this tab has sent since it was loaded, as curl. Newest first. To run one, set{" "}
            <code>SANDLOT_TOKEN</code> to a key, or to the server’s token.
          </p>
          {made.map((command, at) => (
            <article key={made.length - at} className="command">
              <div className="actions">
                <strong>{command.name}</strong>
                <span className="bad">{command.error}</span>
                <small className="push">{clock(command.timeMs)}</small>
              </div>
              <Code text={command.curl} />
            </article>
          ))}
        </div>
      ) : (
        <Empty title="No commands yet">
          <p>Whatever you do in the Inspector appears here as the curl command that does the same.</p>
        </Empty>
      )}
    </>
  );
}
