import { pb } from "@sandlot/client";
import { Archive, ArrowLeftRight, FileDown, GitFork, Pause, Settings2, Shrink, Trash2 } from "lucide-react";
import { useContext } from "react";
import { save } from "../parts/browser";
import { Menu, PageHeader, StateDot } from "../parts/controls";
import { usageParts, words } from "../parts/format";
import { useAction } from "../parts/hooks";
import { href } from "../route";
import { may } from "../server/caller";
import type { Live } from "../server/live";
import { stateOf, titleOf } from "../server/sessions";
import { CanFork } from "./context";
import { dialog } from "./SessionDialogs";

const { MARKDOWN, ARCHIVE } = pb.ExportSessionRequest_Format;

export function Header({ live: { info, session } }: { live: Live }) {
  const [act] = useAction();
  const canFork = useContext(CanFork);
  const download = (format: pb.ExportSessionRequest_Format, suffix: string) =>
    act(async () => save(await session.export(format), `${info.id}.${suffix}`));
  const origin = info.parentSessionId || info.forkedFrom;
  const facts = [
    info.profile && `profile ${info.profile}`,
    info.agent,
    info.model || info.endpoint,
    info.environment,
    !may("prompt") && (may("answer") ? "you can only answer" : "read-only"),
    info.mode === pb.Session_Mode.PLAN && "plan mode",
  ];
  return (
    <PageHeader>
      <div className="heading">
        <h1>{titleOf(info)}</h1>
        <small>
          {/* First, since a narrow screen cuts the line's end. */}
          {origin && (
            <>
              <a href={href("sessions", origin)}>{info.parentSessionId ? "Its parent" : "Its original"}</a>
              {" · "}
            </>
          )}
          {[...facts.filter(Boolean), ...usageParts(info.usage)].join(" · ")}
        </small>
      </div>
      <span className="tag push" role="status" aria-label="State">
        <StateDot session={info} />
        {words(stateOf(info))}
      </span>
      <Menu
        label="Session actions"
        items={[
          may("develop") && ["Settings", Settings2, () => dialog.set({ kind: "settings" })],
          may("develop") && ["Swap agent", ArrowLeftRight, () => dialog.set({ kind: "swap" })],
          canFork && ["Fork", GitFork, () => dialog.set({ kind: "fork" })],
          may("prompt") && ["Compact", Shrink, () => act(() => session.compact())],
          may("prompt") && ["Suspend", Pause, () => dialog.set({ kind: "suspend" })],
          ["Save as Markdown", FileDown, () => download(MARKDOWN, "md")],
          ["Save as an archive", Archive, () => download(ARCHIVE, "archive")],
          may("prompt") && ["Delete", Trash2, () => dialog.set({ kind: "delete" })],
        ]}
      />
    </PageHeader>
  );
}
