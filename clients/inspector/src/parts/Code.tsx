import { Copy } from "lucide-react";
import { useState } from "react";
import { copy } from "./browser";
import { Button } from "./controls";
import { bytes } from "./format";

const MAX_CHARS = 20_000;
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are a terminal's colour codes
const COLOURS = /\u001b\[[\d;]*m/g;

/** Long text shows its start and its end, until the rest is asked for. */
export function Code({ text, lines = 16, prose }: { text: string; lines?: number; prose?: boolean }) {
  const [whole, setWhole] = useState(false);
  const half = Math.ceil(lines / 2);
  const room = Math.min(MAX_CHARS, lines * 200) / 2;
  const head = text.slice(0, room).split("\n", half).join("\n");
  const tail = text.slice(-room).trimEnd().split("\n").slice(-half).join("\n");
  const hidden = text.trimEnd().length - head.length - tail.length;
  const plain = (part: string) => part.replace(COLOURS, "");
  return (
    <div className={prose ? "code prose" : "code"}>
      {whole || hidden < 200 ? (
        <pre>{plain(text.trimEnd())}</pre>
      ) : (
        <>
          <pre>{plain(head)}</pre>
          <Button className="more" onClick={() => setWhole(true)}>
            Show {bytes(hidden)} more
          </Button>
          <pre>{plain(tail)}</pre>
        </>
      )}
      <Button className="corner" icon={Copy} title="Copy" onClick={() => copy(text)} />
    </div>
  );
}
