import { pb } from "@sandlot/client";
import {
  Bot,
  Brain,
  ChevronRight,
  Circle,
  CircleCheck,
  CircleDot,
  FilePen,
  FileSearch,
  Globe,
  type LucideIcon,
  Paperclip,
  Plug,
  Shrink,
  SquareTerminal,
  Wrench,
} from "lucide-react";
import type { ReactNode } from "react";
import { save } from "../parts/browser";
import { Code } from "../parts/Code";
import { Button } from "../parts/controls";
import { Diffs } from "../parts/Diff";
import { bytes, count, firstLine, prettyJson, span, words } from "../parts/format";
import { useAction, useKept, useLoaded } from "../parts/hooks";
import { Markdown } from "../parts/Markdown";
import { isImage, Picture } from "../parts/Picture";
import { href } from "../route";
import { useSession, useWhole } from "./context";
import { verdict } from "./rows";

const { COMMAND, EDIT, READ, WEB, MCP, SUBAGENT } = pb.ToolCall_Category;
const { IN_PROGRESS, COMPLETED, FAILED, DENIED } = pb.Item_Status;
const ICONS: Partial<Record<pb.ToolCall_Category, LucideIcon>> = {
  [COMMAND]: SquareTerminal,
  [EDIT]: FilePen,
  [READ]: FileSearch,
  [WEB]: Globe,
  [MCP]: Plug,
  [SUBAGENT]: Bot,
};

const DELIVERY: Partial<Record<pb.Item_Status, string>> = {
  [IN_PROGRESS]: "Steer · not yet with the model",
  [COMPLETED]: "Steer · delivered",
  [pb.Item_Status.CANCELLED]: "Steer · not delivered: the turn ended first",
};

interface Props {
  cut: pb.Item;
  request?: pb.PermissionRequest;
  asking: boolean;
  lengthMs: number;
  steers: boolean;
}

export function ItemView({ cut, ...rest }: Props) {
  const [item, loadWhole] = useWhole(cut);
  return (
    <>
      <Content cut={item} {...rest} />
      {loadWhole}
    </>
  );
}

function Content(props: Props) {
  const { kind, id } = props.cut;
  switch (kind.case) {
    case "userMessage":
      return (
        <UserMessage message={kind.value} note={props.steers ? DELIVERY[props.cut.status] : undefined} />
      );
    case "agentMessage":
      return <Markdown text={kind.value.text} />;
    case "reasoning":
      return (
        <Fold
          id={id}
          icon={Brain}
          title={firstLine(kind.value.text).replaceAll("**", "") || "Thinking"}
          className="reasoning"
        >
          <Markdown text={kind.value.text} />
        </Fold>
      );
    case "toolCall":
      return <ToolCall call={kind.value} {...props} />;
    case "plan":
      return <Plan steps={kind.value.steps} />;
    case "compaction": {
      const { tokensBefore, tokensAfter } = kind.value;
      return (
        <p className="note">
          <Shrink /> The agent shortened its context
          {tokensBefore !== undefined && ` from ${count(tokensBefore)} tokens`}
          {tokensAfter !== undefined && ` to ${count(tokensAfter)}`}.
        </p>
      );
    }
  }
}

function UserMessage({ message, note }: { message: pb.UserMessage; note?: string }) {
  return (
    <div className="user">
      {(message.generated || note) && <small>{message.generated ? "Written by Sandlot" : note}</small>}
      <Code text={message.text} lines={message.generated ? 4 : 30} prose />
      {message.attachments.map((attachment, at) => (
        <Attached key={at} {...attachment} />
      ))}
    </div>
  );
}

function Attached({ name, mediaType, contentId, sizeBytes }: pb.Attachment) {
  const session = useSession();
  const [act] = useAction();
  const { value: image } = useLoaded(async (signal) =>
    isImage(name, mediaType) ? session.content(contentId, { signal }) : undefined,
  );
  return (
    <>
      <Picture className="thumbnail" content={image} name={name} />
      <Button
        className="tag"
        icon={Paperclip}
        onClick={() => act(async () => save(await session.content(contentId), name))}
      >
        {name} · {bytes(sizeBytes)}
      </Button>
    </>
  );
}

function Plan({ steps }: { steps: pb.Plan_Step[] }) {
  return (
    <ul className="plan" aria-label="Plan">
      {steps.map(({ text, status }, at) => {
        const name = pb.Plan_Step_Status[status];
        const Icon = name === "COMPLETED" ? CircleCheck : name === "IN_PROGRESS" ? CircleDot : Circle;
        return (
          <li key={at} className={name?.toLowerCase()}>
            <Icon aria-label={words(name)} /> {text}
          </li>
        );
      })}
    </ul>
  );
}

function ToolCall({
  call,
  cut: { id, status, truncated, outcomeUnknown },
  request,
  asking,
  lengthMs,
}: Props & { call: pb.ToolCall }) {
  const { command, fileChanges, output, category } = call;
  const failed = status === FAILED || status === DENIED;
  const title = command ? firstLine(command.line) : call.title || call.name;
  const [tone, outcome] = asking
    ? ["warn", "Needs you"]
    : status === COMPLETED
      ? ["", span(lengthMs)]
      : [
          failed ? "bad" : "",
          outcomeUnknown
            ? "Outcome unknown"
            : command?.exitCode
              ? `Exit ${command.exitCode}`
              : words(pb.Item_Status[status]),
        ];
  const showsOutput = output && (failed || !fileChanges.length);
  return (
    <Fold
      id={id}
      icon={ICONS[category] ?? Wrench}
      title={command ? <code>{title}</code> : title}
      aside={
        status === IN_PROGRESS && !asking ? (
          <span className="dot running" title="Running" />
        ) : (
          <span className={tone}>{outcome}</span>
        )
      }
      open={!!call.childSessionId || (!asking && (failed || category === COMMAND || category === EDIT))}
    >
      {command && (command.line.length > 70 || title !== command.line) && <Code text={command.line} />}
      {!command && !fileChanges.length && call.inputJson.length > 2 && (
        <Code text={prettyJson(call.inputJson)} />
      )}
      {call.childSessionId && (
        <small>
          <a href={href("sessions", call.childSessionId)}>Open the child session</a>
        </small>
      )}
      <Diffs changes={fileChanges} truncated={truncated} />
      {showsOutput && <Code text={output} />}
      {request && !asking && <small>{verdict(request)}</small>}
      {request?.updatedInputJson && <Code text={`Corrected to ${prettyJson(request.updatedInputJson)}`} />}
    </Fold>
  );
}

interface FoldProps {
  id: string;
  icon: LucideIcon;
  title: ReactNode;
  aside?: ReactNode;
  /** Until a person opens or closes it. */
  open?: boolean;
  className?: string;
  children: ReactNode;
}

export function Fold({
  id,
  icon: Icon,
  title,
  aside,
  open: initially = false,
  className = "",
  children,
}: FoldProps) {
  const [open, setOpen] = useKept(`open ${useSession().id} ${id}`, initially);
  return (
    <div className={`fold ${className}`}>
      <button type="button" aria-expanded={open} onClick={() => setOpen(!open)}>
        <Icon />
        <span className="clip">{title}</span>
        <ChevronRight className="chevron" />
        <small className="push">{aside}</small>
      </button>
      {open && <div className="body">{children}</div>}
    </div>
  );
}
