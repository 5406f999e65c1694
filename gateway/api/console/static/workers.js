// Draws /server_info: a column of workers for each role, and the pages that flow between them.

import { html, stackedBar } from "./dom.js";
import { bytes, count, duration, percent } from "./format.js";

/** Return the two columns and the flow. Rates are of the time between the two replies. */
export function drawWorkers(previous, current) {
  const seconds = Math.max(current.recent.time - previous.recent.time, 0.001);
  const workers = current.workers.map((worker) => {
    // A restarted worker has a new pid and counts from zero.
    const isSame = (other) => other.address === worker.address && other.pid === worker.pid;
    const earlier = previous.workers.find(isSame) ?? worker;
    const rate = (group, name) => (worker[group][name] - earlier[group][name]) / seconds;
    return { ...worker, rate };
  });
  const column = (role) => {
    const hasRole = (worker) => (worker.role === "prefill") === (role === "Prefill");
    const cards = [
      ...workers.filter(hasRole).map(drawWorker),
      ...current.unavailable_workers.filter(hasRole).map(drawUnavailable),
    ];
    const empty = html("p", { class: "card quiet" }, "No worker has this role.");
    return html("div", { class: role.toLowerCase() }, html("h3", {}, role), cards.length ? cards : empty);
  };
  return [column("Prefill"), drawFlow(workers), column("Decode")];
}

function drawFlow(workers) {
  const sum = (figure) => workers.reduce((total, worker) => total + figure(worker), 0);
  const pagesPerSecond = sum((worker) => worker.rate("transfers", "bytes") / (worker.page_bytes || Infinity));
  return html(
    "div",
    { class: pagesPerSecond ? "flow moving" : "flow" },
    html("div", { class: "arrow", "aria-hidden": "true" }),
    html("strong", {}, `${count(pagesPerSecond)} pages/s`),
    html("span", { class: "quiet" }, `${bytes(sum((worker) => worker.rate("transfers", "bytes")))}/s`),
    html("span", { class: "quiet" }, `${bytes(sum((worker) => worker.transfers.bytes))} moved`),
  );
}

function drawWorker(worker) {
  const { load, rate } = worker;
  const figures = {
    Busy: percent(worker.timing.busy_share),
    Running: count(load.running),
    Waiting: count(load.waiting),
    Backlog: duration(1000 * load.backlog_seconds),
    "Computed/s": count(rate("totals", "computed_tokens")),
    "Fetched/s": count(rate("totals", "peer_tokens")),
    "Output/s": count(rate("totals", "generated_tokens")),
    Preempted: count(worker.totals.preemptions),
  };
  const entries = Object.entries(figures).map(([name, text]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, text)),
  );
  return html(
    "article",
    { class: "card worker" },
    html("h4", {}, worker.address, worker.draining && html("em", {}, "draining")),
    html("dl", {}, entries),
    drawPool("KV pages", worker.pages),
    drawPool("State pages", worker.state_pages),
    drawTier("Host tier", worker.tiers.host_bytes, worker.tiers.host_capacity_bytes),
    drawTier("Storage tier", worker.tiers.storage_bytes, worker.tiers.storage_capacity_bytes),
  );
}

function drawPool(title, pages) {
  const parts = [
    { name: "held", value: pages.held, color: "blue" },
    { name: "cached", value: pages.cached, color: "green" },
    pages.quarantined > 0 && { name: "quarantined", value: pages.quarantined, color: "red" },
    { name: "free", value: pages.free, color: "grey" },
  ];
  return pages.total > 0 && stackedBar(title, parts.filter(Boolean), count);
}

function drawTier(title, used, capacity) {
  const parts = [
    { name: "used", value: used, color: "green" },
    { name: "free", value: Math.max(capacity - used, 0), color: "grey" },
  ];
  return used + capacity > 0 && stackedBar(title, parts, bytes);
}

function drawUnavailable(worker) {
  return html(
    "article",
    { class: "card worker down" },
    html("h4", {}, worker.address, html("em", {}, "down")),
    html("p", {}, worker.problem),
  );
}
