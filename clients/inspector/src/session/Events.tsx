import { toJsonString } from "@bufbuild/protobuf";
import { pb } from "@sandlot/client";
import { memo, useDeferredValue, useMemo } from "react";
import { Code } from "../parts/Code";
import { CopyCurl, Empty } from "../parts/controls";
import { clock, firstLine, ms, plural, usageParts } from "../parts/format";
import { useKept } from "../parts/hooks";
import { LongList } from "../parts/LongList";
import { href } from "../route";
import { asCurl } from "../server/curl";
import type { Live } from "../server/live";

const KINDS = new Map(pb.EventSchema.oneofs[0]?.fields.map((field) => [field.localName, field.name]));
const NO_DELTAS = "all but deltas";

/** `range` is FIRST-LAST, in sequences, or empty for all. */
export function Events({ live: { events, info }, range }: { live: Live; range: string }) {
  const [first = 0, last = Infinity] = range ? range.split("-").map(Number) : [];
  const [kind, setKind] = useKept(`events kind ${info.id} ${range}`, "");
  const [search, setSearch] = useKept(`events search ${info.id} ${range}`, "");
  const needle = useDeferredValue(search.trim().toLowerCase());

  // Each event is tested once for each filter, not at every redraw.
  const found = useMemo(() => ({ kind, needle, rows: [] as pb.Event[], tested: 0 }), [kind, needle]);
  for (const event of events.slice(found.tested)) {
    if (event.sequence < first || event.sequence > last) continue;
    const name = KINDS.get(event.payload.case ?? "") ?? "";
    const wanted = !kind || name === kind || (kind === NO_DELTAS && name !== "item_delta");
    if (wanted && (!needle || name.includes(needle) || mentions(event, needle))) found.rows.push(event);
  }
  found.tested = events.length;

  const request = { sessionId: info.id, skipDeltas: kind === NO_DELTAS };
  return (
    <>
      <div className="toolbar">
        <input
          type="search"
          aria-label="Filter events"
          placeholder="Filter by text or id"
          value={search}
          onChange={({ target }) => setSearch(target.value)}
        />
        <select aria-label="Kind of event" value={kind} onChange={({ target }) => setKind(target.value)}>
          <option value="">all kinds</option>
          {[NO_DELTAS, ...KINDS.values()].map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        {range && <a href={href("sessions", info.id, "events")}>All events</a>}
        <small className="push wide-only">{plural(found.rows.length, "event")}</small>
        <span className="wide-only">
          <CopyCurl command={() => asCurl(pb.AgentService.method.watchEvents, request)} />
        </span>
      </div>
      {found.rows.length ? (
        <LongList
          key={`${kind} ${needle}`}
          label="Events"
          className="events"
          rows={found.rows.slice()}
          follow
        >
          {(event) => <EventRow key={event.sequence} event={event} />}
        </LongList>
      ) : (
        <Empty title="No event matches" />
      )}
    </>
  );
}

const EventRow = memo(({ event }: { event: pb.Event }) => {
  const [open, setOpen] = useKept(`event ${event.sessionId} ${event.sequence}`, false);
  const name = KINDS.get(event.payload.case ?? "") ?? "unknown";
  const time = ms(event.time) ?? 0;
  return (
    <div className="event">
      <button type="button" aria-expanded={open} onClick={() => setOpen(!open)}>
        <span className="muted number">{String(event.sequence)}</span>
        <span className="muted wide-only">
          {clock(time)}.{String(time % 1000).padStart(3, "0")}
        </span>
        <span className={`kind of-${name.split("_")[0]}`}>{name}</span>
        <span className="clip">{firstLine(summary(event.payload))}</span>
      </button>
      {open && <Code text={toJsonString(pb.EventSchema, event, { prettySpaces: 2 })} lines={80} />}
    </div>
  );
});

function mentions(value: unknown, needle: string): boolean {
  if (typeof value === "string") return value.toLowerCase().includes(needle);
  if (typeof value !== "object" || !value) return false;
  for (const key in value) {
    const ours = key === "$typeName" || key === "$unknown";
    if (!ours && mentions(value[key as keyof object], needle)) return true;
  }
  return false;
}

function summary(payload: pb.Event["payload"]): string {
  switch (payload.case) {
    case "sessionUpdated":
      return pb.Session_State[payload.value.state] ?? "";
    case "turnQueued":
    case "turnStarted":
      return payload.value.prompt;
    case "turnEnded":
      return pb.Turn_StopReason[payload.value.stopReason] ?? "";
    case "itemStarted":
    case "itemUpdated":
    case "itemCompleted": {
      const { case: name, value } = payload.value.kind;
      return `${name} ${value && "text" in value ? value.text : value && "title" in value ? value.title : ""}`;
    }
    case "permissionRequested":
      return payload.value.title;
    case "permissionResolved":
      return pb.PermissionRequest_Decision[payload.value.decision] ?? "";
    case "questionAsked":
    case "questionResolved":
      return payload.value.parts[0]?.text ?? "";
    case "toolRequested":
    case "toolResolved":
      return payload.value.name;
    case "usageUpdated":
      return usageParts(payload.value.session).join(" · ");
    case "notice":
      return payload.value.message;
    case "itemDelta":
    case "unmapped":
      return payload.value.text;
    default:
      return "";
  }
}
