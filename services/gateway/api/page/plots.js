// Plots of what the counters of /metrics have gained in the last few seconds.

import { byId, duration, element, number } from "./common.js";

const WINDOW_SECONDS = 5;
const SHOWN_SECONDS = 60;
const [WIDTH, HEIGHT, LEFT, MARGIN] = [320, 110, 42, 8];

const quantiles = (name) => ({
  median: (gained) => quantile(gained, name, 0.5),
  "95th percentile": (gained) => quantile(gained, name, 0.95),
});
const rate = (name) => (gained, seconds) => (gained.get(name) ?? 0) / seconds;
const PLOTS = [
  ["Time to first token", duration, quantiles("vllm:time_to_first_token_seconds")],
  ["Time between tokens", duration, quantiles("vllm:inter_token_latency_seconds")],
  ["Tokens a second", number, {
    generated: rate("vllm:generation_tokens_total"),
    "from the cache": rate("vllm:prefix_cache_hits_total"),
  }],
];

const scrapes = []; // of { time, counters }
const points = []; // of { time, values by plot and series }

export function showPlots(text) {
  const time = performance.now() / 1000;
  const counters = parse(text);
  while (scrapes.length > 1 && time - scrapes[0].time > WINDOW_SECONDS) scrapes.shift();
  while (points.length && time - points[0].time > SHOWN_SECONDS) points.shift();
  if (scrapes.length) {
    const { time: then, counters: before } = scrapes[0];
    // A gateway that has restarted counts from 0 again.
    const gained = new Map([...counters].map(([key, now]) => [key, Math.max(now - (before.get(key) ?? 0), 0)]));
    const values = PLOTS.map(([, , series]) => Object.values(series).map((read) => read(gained, time - then)));
    points.push({ time, values });
  }
  scrapes.push({ time, counters });
  byId("plots").replaceChildren(...PLOTS.map((plot, index) => figure(...plot, index, time)));
}

// Sums over the model and its adapters. A bucket's key is its metric's name, a space and its bound.
function parse(text) {
  const counters = new Map();
  for (const [, name, labels, value] of text.matchAll(/^(vllm:\w+)\{(.*)\} (\S+)$/gm)) {
    const bound = labels.match(/\ble="([^"]+)"/)?.[1];
    const key = bound ? `${name} ${bound}` : name;
    counters.set(key, (counters.get(key) ?? 0) + Number(value));
  }
  return counters;
}

// As Prometheus estimates it: evenly spread within a bucket.
function quantile(gained, name, share) {
  const buckets = [...gained]
    .filter(([key]) => key.startsWith(`${name}_bucket `))
    .map(([key, count]) => [Number(key.split(" ")[1].replace("Inf", "Infinity")), count])
    .sort(([a], [b]) => a - b);
  const wanted = share * (buckets.at(-1)?.[1] ?? 0);
  let [low, below] = [0, 0];
  for (const [high, count] of wanted ? buckets : []) {
    if (count >= wanted) return high === Infinity ? low : low + ((high - low) * (wanted - below)) / (count - below);
    [low, below] = [high, count];
  }
  return null;
}

function figure(title, format, series, index, now) {
  const top = Math.max(...points.flatMap((point) => point.values[index]), 0) * 1.1 || 1;
  const x = (time) => WIDTH - 2 - ((now - time) / SHOWN_SECONDS) * (WIDTH - 2 - LEFT);
  const y = (value) => HEIGHT - MARGIN - (value / top) * (HEIGHT - 2 * MARGIN);
  const svg = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const value of [0, top / 2, top]) {
    svg.append(
      element("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
      element("text", { x: LEFT - 4, y: y(value) + 3, "text-anchor": "end" }, format(value)),
    );
  }
  const legend = Object.keys(series).map((name, number) => {
    const values = points.map((point) => point.values[index][number]);
    const steps = values.map((value, at) =>
      value === null ? "" : `${(values[at - 1] ?? null) === null ? "M" : "L"}${x(points[at].time)},${y(value)} h0`,
    );
    svg.append(element("path", { d: steps.join(""), class: `series${number}` }));
    const last = values.at(-1) ?? null;
    return element("span", { class: `series${number}` }, `${name} ${last === null ? "–" : format(last)}`);
  });
  const heading = element("h2", {}, `${title} `, element("small", {}, "last minute"));
  return element("figure", {}, heading, ...legend, svg);
}
