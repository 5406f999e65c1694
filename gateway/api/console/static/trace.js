// Draws a reply's trace: where its prompt came from, what was moved, and where its time went.

import { html, stackedBar } from "./dom.js";
import { count, duration } from "./format.js";

export function drawTrace(trace, usage) {
  const fromTiers = trace.cached_host + trace.cached_storage;
  const tokens = [
    { name: "cached", value: trace.cached - fromTiers, color: "green" },
    fromTiers > 0 && { name: "from a tier", value: fromTiers, color: "purple" },
    { name: "computed", value: trace.computed, color: "orange" },
  ];
  const times = [
    { name: "queue", value: trace.queue_ms, color: "grey" },
    trace.encode_ms > 0 && { name: "encode", value: trace.encode_ms, color: "green" },
    { name: "prefill", value: Math.max(0, trace.prefill_ms - trace.encode_ms), color: "orange" },
    { name: "transfer", value: trace.transfer_ms, color: "purple" },
    { name: "decode", value: trace.decode_ms, color: "blue" },
  ];
  const facts = [
    trace.image_tokens > 0 && `Images: ${count(trace.image_tokens)} tokens.`,
    `Moved between workers: ${count(trace.transferred)} tokens.`,
    `Output: ${count(usage.completion_tokens)} tokens.`,
    trace.drafted > 0 && `Drafts accepted: ${count(trace.accepted)} of ${count(trace.drafted)}.`,
  ];
  return html(
    "div",
    { class: "trace" },
    stackedBar("Prompt tokens", tokens.filter(Boolean), count),
    stackedBar("Time", times.filter(Boolean), duration),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" ")),
  );
}
