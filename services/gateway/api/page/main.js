import "./chat.js";
import { byId, call } from "./common.js";
import { showFleet } from "./fleet.js";
import { showPlots } from "./plots.js";

const POLL_MS = 1000;

async function fleet() {
  const read = async (name) => (await (await call(`admin/${name}`, "admin-key")).json())[name];
  showFleet(...(await Promise.all([read("workers"), read("requests")])));
}

async function plots() {
  const text = await (await call("metrics")).text();
  byId("model").textContent = text.match(/^vllm:num_requests_running\{model_name="([^"]*)"/m)?.[1] ?? "";
  showPlots(text);
}

for (;;) {
  if (!document.hidden) {
    const results = await Promise.allSettled([fleet(), plots()]);
    const error = results.find((result) => result.reason)?.reason;
    const unanswered = error && error.name !== "Error";
    byId("notice").textContent = unanswered ? "The gateway does not answer." : (error?.message ?? "");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
