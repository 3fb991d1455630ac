/** Markdown as React elements. No text becomes HTML, and nothing is fetched. */

import { lexer, type MarkedToken, type Token } from "marked";
import { createElement, Fragment, memo, type ReactNode } from "react";
import { Code } from "./Code";

const MAX_CHARS = 30_000; // a streaming message is parsed again at each redraw
const ENTITIES: Record<string, string> = {
  amp: "&",
  lt: "<",
  gt: ">",
  quot: '"',
  "#39": "'",
  nbsp: "\u00a0",
};

export const Markdown = memo(({ text }: { text: string }) => {
  try {
    if (text.length <= MAX_CHARS) return <div className="markdown">{nodes(lexer(text, { gfm: true }))}</div>;
  } catch {
    // Nested too deeply to parse.
  }
  return <Code text={text} prose />;
});

function nodes(tokens: Token[] = [], depth = 0): ReactNode {
  if (depth > 40) throw new RangeError("nested too deeply");
  return tokens.map((token, at) => <Fragment key={at}>{node(token as MarkedToken, depth + 1)}</Fragment>);
}

function node(token: MarkedToken, depth: number): ReactNode {
  const inner = (parent: { tokens?: Token[] }) => nodes(parent.tokens, depth);
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "paragraph":
      return <p>{inner(token)}</p>;
    case "heading":
      return createElement(`h${Math.min(6, token.depth + 2)}`, null, inner(token));
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return createElement(token.type, null, inner(token));
    case "br":
    case "hr":
      return createElement(token.type);
    case "codespan":
      return <code>{token.text}</code>;
    case "code":
      return <Code text={token.text} lines={60} />;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "list": {
      const items = token.items.map((item, at) => <li key={at}>{inner(item)}</li>);
      return token.ordered ? <ol start={Number(token.start)}>{items}</ol> : <ul>{items}</ul>;
    }
    case "table": {
      const row = (cells: typeof token.header, tag: string) =>
        cells.map((cell, key) => createElement(tag, { key, style: { textAlign: cell.align } }, inner(cell)));
      return (
        <table>
          <thead>
            <tr>{row(token.header, "th")}</tr>
          </thead>
          <tbody>
            {token.rows.map((cells, at) => (
              <tr key={at}>{row(cells, "td")}</tr>
            ))}
          </tbody>
        </table>
      );
    }
    case "link":
      return link(token.href, inner(token));
    case "image":
      return link(token.href, <span className="unloaded">Image not loaded: {token.text || token.href}</span>);
    case "escape":
      return token.text;
    case "text":
      return token.tokens
        ? inner(token)
        : token.raw.replace(/&(#?\w+);/g, (all, name) => entity(name) ?? all);
    default:
      return token.raw;
  }
}

const entity = (name: string) => (Object.hasOwn(ENTITIES, name) ? ENTITIES[name] : undefined);

function link(href: string, content: ReactNode): ReactNode {
  // A link to this server could hold a sign-in token of somebody else's.
  if (!/^https?:\/\//i.test(href) || !URL.canParse(href) || new URL(href).origin === location.origin) {
    return <span title={href}>{content}</span>;
  }
  return (
    <a href={href} title={href} target="_blank" rel="noopener noreferrer">
      {content}
    </a>
  );
}
