import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import type { pb } from "@sandlot/client";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const ms = (time: Timestamp | undefined) => (time ? timestampMs(time) : undefined);
export const count = (value: bigint | number | undefined) =>
  value === undefined ? "–" : compact.format(value);
export const plural = (n: number, noun: string) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const clock = (timeMs = 0) => new Date(timeMs).toLocaleTimeString("en-GB");
export const dollars = (usd: number | undefined) =>
  usd === undefined ? "–" : `$${usd.toFixed(usd < 1 ? 4 : 2)}`;

/** `LIMIT_REACHED` as "Limit reached". A newer server's value has no name here. */
export function words(name = "unknown"): string {
  return name.charAt(0).toUpperCase() + name.slice(1).toLowerCase().replaceAll("_", " ");
}

export function span(lengthMs: number): string {
  const seconds = Math.round(lengthMs / 1000);
  if (lengthMs < 1000) return `${Math.max(0, Math.round(lengthMs))} ms`;
  if (seconds < 60) return `${(lengthMs / 1000).toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

export function ago(timeMs = 0): string {
  const minutes = Math.floor((Date.now() - timeMs) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

export function bytes(size: bigint | number): string {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, Number(size))) / 10));
  return `${Number((Number(size) / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** What is unknown is left out, not shown as zero. */
export function usageParts(usage: pb.Usage | undefined): string[] {
  const tokens =
    usage?.inputTokens !== undefined &&
    `${count(usage.inputTokens)} tokens in, ${count(usage.outputTokens)} out`;
  return [tokens, usage?.costUsd !== undefined && dollars(usage.costUsd)].filter((part) => part !== false);
}

export const firstLine = (text: string) => text.slice(0, 300).trim().split("\n")[0] ?? "";

export function prettyJson(text: string): string {
  try {
    // Parsing would round a long integer.
    return /\d{16}/.test(text) ? text : JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    return text;
  }
}

/** Spells out the characters that could hide or reorder part of what is approved. */
export const visible = (text: string) =>
  text.replace(
    /(?![\n\t ])[\p{Cc}\p{Z}\p{Cf}\p{Default_Ignorable_Code_Point}]/gu,
    (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`,
  );
