import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { pb } from "@sandlot/client";
import { useState } from "react";
import { count, dollars, words } from "../parts/format";
import { useLoaded } from "../parts/hooks";
import { Table } from "../parts/Table";
import { client } from "../server/connection";

const GROUPS = ["agent", "model", "key", "label", "project"] as const;
const DAY_MS = 86_400_000;

type Group = (typeof GROUPS)[number];

/** In UTC, as the server counts days. */
function monthAgo(months: number): number {
  const now = new Date();
  return Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - months);
}

const monthName = (months: number) =>
  new Date(monthAgo(months)).toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" });

function nameOf(row: pb.UsageReport_Row, group: Group): string {
  return group === "label"
    ? Object.entries(row.labels)
        .map((pair) => pair.join("="))
        .join(", ")
    : row[group];
}

export function Spend({ budgetUsd }: { budgetUsd?: number }) {
  const [months, setMonths] = useState(0);
  const [group, setGroup] = useState<Group>("agent");
  const [start, end] = [monthAgo(months), monthAgo(months - 1)];
  const { value, error } = useLoaded((signal) => {
    const range = { startTime: timestampFromMs(start), endTime: timestampFromMs(end) };
    return Promise.all(["day", group].map((by) => client.usage({ ...range, groupBy: [by] }, { signal })));
  }, `${months} ${group}`);
  const [byDay, grouped] = value ?? [];
  const days = Array.from({ length: (end - start) / DAY_MS }, (_, at) => {
    const day = new Date(start + at * DAY_MS).toISOString().slice(0, 10);
    return { day, usd: byDay?.rows.find((row) => row.day === day)?.usage?.costUsd ?? 0 };
  });
  const most = Math.max(...days.map(({ usd }) => usd));
  return (
    <>
      <div className="actions">
        <h2>
          Spend: {dollars(byDay && (byDay.total?.costUsd ?? 0))}
          {budgetUsd !== undefined && ` of ${dollars(budgetUsd)}`}
        </h2>
        <select
          className="push"
          aria-label="Month"
          value={months}
          onChange={({ target }) => setMonths(Number(target.value))}
        >
          {Array.from({ length: 13 }, (_, at) => (
            <option key={at} value={at}>
              {monthName(at)}
            </option>
          ))}
        </select>
        <select
          aria-label="Group by"
          value={group}
          onChange={({ target }) => setGroup(target.value as Group)}
        >
          {GROUPS.map((name) => (
            <option key={name} value={name}>
              By {name}
            </option>
          ))}
        </select>
      </div>
      {error && <p className="bad">{error.message}</p>}
      {!!byDay?.unpricedTokens && (
        <p className="warn">
          {count(byDay.unpricedTokens)} tokens have no known price, and are not in the cost.
        </p>
      )}
      <figure className="chart" aria-label="Spend by day">
        <figcaption>Highest day: {dollars(most)}</figcaption>
        <div>
          {days.map(({ day, usd }, at) => (
            <span
              key={day}
              role="img"
              aria-label={`${day}: ${dollars(usd)}`}
              title={`${day}: ${dollars(usd)}`}
              data-day={at % 5 ? "" : at + 1}
            >
              <span style={{ height: `${most && (100 * usd) / most}%` }} />
            </span>
          ))}
        </div>
      </figure>
      <Table
        label="Spend"
        head={[words(group), "Cost", "Tokens in", "Tokens out", "Unpriced", "Tool calls"]}
        rows={(grouped?.rows ?? []).map((row) => [
          nameOf(row, group) || "–",
          dollars(row.usage?.costUsd),
          ...[row.usage?.inputTokens, row.usage?.outputTokens, row.unpricedTokens, row.usage?.toolCalls].map(
            count,
          ),
        ])}
      />
    </>
  );
}
