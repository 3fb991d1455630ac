import { create } from "@bufbuild/protobuf";
import { pb, Session } from "@sandlot/client";
import { useState } from "react";
import { Empty, PageHeader } from "../parts/controls";
import { ago, firstLine, ms } from "../parts/format";
import { useSettled } from "../parts/hooks";
import { href } from "../route";
import { calls } from "../server/connection";
import { inbox, OLDEST } from "../server/inbox";
import { SessionContext } from "../session/context";
import { PermissionCard } from "../session/requests/PermissionCard";
import { QuestionCard } from "../session/requests/QuestionCard";

const keyOf = ({ sessionId, waiting }: pb.InboxEntry) => `${sessionId} ${waiting.value?.id}`;

export function Inbox() {
  const entries = inbox.useValue();
  return (
    <>
      <PageHeader>
        <h1>Inbox</h1>
      </PageHeader>
      {entries?.length === 0 && <Empty title="Nothing waits for an answer" />}
      {!!entries?.length && (
        <div className="page">
          {entries.map((entry, place) => (
            <Entry key={keyOf(entry)} entry={entry} place={place} />
          ))}
          {entries.length >= OLDEST && <p className="muted">These are the oldest {OLDEST}.</p>}
        </div>
      )}
    </>
  );
}

function Entry({ entry, place }: { entry: pb.InboxEntry; place: number }) {
  const { sessionId, labels, prompt, agent, gitUrl, cwd, waiting } = entry;
  const [session] = useState(() => new Session(calls, create(pb.SessionSchema, { id: sessionId })));
  // When one is answered, the next slides under the pointer.
  const settled = useSettled(String(place));
  const title = labels.title || sessionId;
  return (
    <article className="entry" aria-label={title}>
      <div className="actions">
        <a href={href("sessions", sessionId)}>
          <strong>{title}</strong>
        </a>
        <small className="push">{ago(ms(waiting.value?.createTime))}</small>
      </div>
      <small className="clip">{[firstLine(prompt), agent, gitUrl || cwd].join(" · ")}</small>
      <SessionContext value={session}>
        {waiting.case === "permissionRequest" && <PermissionCard asked={waiting.value} held={!settled} />}
        {waiting.case === "question" && <QuestionCard asked={waiting.value} />}
      </SessionContext>
      {waiting.case === "toolRequest" && (
        <p>
          Waiting for the program that runs the tool <code>{waiting.value.name}</code>
        </p>
      )}
    </article>
  );
}
