// A card for each worker, and a line for each pair that KV has lately passed between.

import { byId, element, number } from "./common.js";

const RATE_SECONDS = 5;
const FLOW_SECONDS = 10;

const history = []; // of { time, workers by id }
const firstSeen = new Map(); // by request id, on this browser's clock; what was there at the start is old

export function showFleet(workers, requests) {
  const time = performance.now() / 1000;
  const opening = history.length === 0;
  history.push({ time, workers: new Map(workers.map((worker) => [worker.id, worker])) });
  while (history.length > 2 && time - history[0].time > RATE_SECONDS) history.shift();

  const cards = new Map(workers.map((worker) => [worker.id, card(worker, time)]));
  for (const [id, prefills] of [["senders", true], ["receivers", false]]) {
    const own = workers.filter((worker) => ["prefill", "encode"].includes(worker.role) === prefills);
    byId(id).replaceChildren(...own.map((worker) => cards.get(worker.id)));
  }
  if (!workers.length) byId("senders").append("No worker has joined.");

  for (const request of requests) {
    if (request.id && !firstSeen.has(request.id)) {
      firstSeen.set(request.id, { ...request, time: opening ? -Infinity : time });
    }
  }
  const listed = new Set(requests.map((request) => request.id));
  const flows = new Map();
  for (const [id, { time: seen, worker, source, lender }] of firstSeen) {
    if (time - seen > FLOW_SECONDS) {
      if (!listed.has(id)) firstSeen.delete(id);
      continue;
    }
    for (const flow of [[source, worker, "handed"], [lender, source ?? worker, "lent"]]) {
      const key = JSON.stringify(flow);
      if (cards.has(flow[0]) && cards.has(flow[1])) flows.set(key, (flows.get(key) ?? 0) + 1);
    }
  }
  const lines = [...flows].map(([key, count]) => line(cards, ...JSON.parse(key), count));
  byId("flows").replaceChildren(...lines);
}

function card(worker, time) {
  const before = history[0].workers.get(worker.id) ?? worker;
  const rate = (name) => (worker[name] - before[name]) / (time - history[0].time || 1);
  const row = (...parts) => element("div", {}, ...parts);
  const small = (text) => element("small", {}, text);
  const state = element("span", { class: `state ${worker.state}` }, `${worker.role}, ${worker.state}`);
  const [held, total] = [worker.blocks_held, worker.blocks_total];
  return element(
    "div",
    { class: "worker" },
    row(element("b", {}, worker.id), state),
    row(`${worker.running} running, ${worker.waiting} waiting`, small(`TP ${worker.tp}, PP ${worker.pp}`)),
    element("progress", { value: held, max: total || 1, "aria-label": "KV blocks held" }),
    row(small(`${held} of ${total} blocks`), small(`KV in ${number(rate("kv_bytes_received") / 1e6)} MB/s`)),
    small(`${number(rate("prefill_tokens"))} prompt and ${number(rate("generated_tokens"))} new tokens/s`),
  );
}

function line(cards, from, to, kind, count) {
  const map = byId("map").getBoundingClientRect();
  const middle = map.width / 2;
  const [start, end] = [from, to].map((id) => {
    const box = cards.get(id).getBoundingClientRect();
    const x = (box.left - map.left < middle ? box.right : box.left) - map.left;
    return { x, y: box.top - map.top + box.height / 2 };
  });
  const d = `M${start.x},${start.y} C${middle},${start.y} ${middle},${end.y} ${end.x},${end.y}`;
  return element("path", { d, class: kind, "stroke-width": Math.min(1.5 + Math.log2(count), 7) });
}
