// A chat that shows where each answer was computed, and how long each stage took.

import { byId, call, duration, element } from "./common.js";

const STAGES = ["tokenize", "route", "blocks", "queue", "compute", "transfer"];
const RESUME_MS = 60_000;
const BUSY_MS = 600_000; // since the last event, while the server answers 429
const PASSING_STATUSES = [429, 502, 503, 504];

const turns = byId("turns");
let messages = [];
let answering = null; // an AbortController

document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const text = byId("message").value.trim();
  const files = [...byId("pictures").files];
  if (!text && !files.length) return;
  event.target.reset();
  showCount();
  byId("send").textContent = "Stop";
  answering = new AbortController();
  await answer(text, files, answering.signal);
  answering = null;
  byId("send").textContent = "Send";
});

byId("attach").addEventListener("click", () => byId("pictures").click());
byId("pictures").addEventListener("change", showCount);

function showCount() {
  const count = byId("pictures").files.length;
  byId("attach").textContent = count ? `Picture (${count})` : "Picture";
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  turns.replaceChildren();
});

async function answer(words, files, signal) {
  const chat = messages; // Clear may replace it meanwhile
  const [reasoning, text] = ["reasoning", "answer"].map((kind) => element("p", { class: kind }));
  const [asked, question] = [element("p", { class: "user" }, words), { role: "user", content: words }];
  turns.append(asked, reasoning, text);
  try {
    if (files.length) {
      const urls = await Promise.all(files.map(dataUrl));
      asked.prepend(...urls.map((src, at) => element("img", { src, alt: files[at].name })));
      const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
      question.content = words ? [...parts, { type: "text", text: words }] : parts;
    }
    const body = JSON.stringify({ messages: [...chat, question], stream: true, return_trace: true });
    for await (const chunk of chunks(body, signal)) {
      reasoning.append(chunk.choices[0]?.delta.reasoning ?? "");
      text.append(chunk.choices[0]?.delta.content ?? "");
      if (chunk.trace) turns.append(...describe(chunk.trace).map((line) => element("small", {}, line)));
      turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) turns.append(element("p", { class: "error" }, error.message));
    turns.scrollTop = turns.scrollHeight;
  }
  if (text.textContent) chat.push(question, { role: "assistant", content: text.textContent });
}

// If the connection breaks, the request is sent again with the id of the last event.
async function* chunks(body, signal) {
  for (let last = "0", deadline = 0, latest = 0; ; ) {
    try {
      const options = { method: "POST", body, signal, headers: { "Last-Event-ID": last } };
      for await (const { id, data } of events(await call("v1/chat/completions", "api-key", options))) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        const status = chunk.error?.code === "shutting_down" ? 503 : 500;
        if (chunk.error) throw Object.assign(new Error(chunk.error.message), { status });
        [last, deadline, latest] = [id, Date.now() + RESUME_MS, Date.now() + BUSY_MS];
        yield chunk;
      }
      throw new TypeError("The answer broke off."); // as fetch throws when the network fails
    } catch (error) {
      const passes = error instanceof TypeError || PASSING_STATUSES.includes(error.status);
      const isBusy = error.status === 429; // the server keeps a stream for as long as it is asked for
      if (isBusy && deadline) deadline = Math.min(Date.now() + RESUME_MS, latest);
      if (signal.aborted || !passes || Date.now() > deadline) throw error;
      await new Promise((resolve) => setTimeout(resolve, isBusy ? 1000 : 250));
    }
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const parts = (rest + piece.value).split("\n\n");
    rest = parts.pop();
    yield* parts.map((part) => /^(?:id: (?<id>.*)\n)?data: (?<data>.*)$/.exec(part).groups);
  }
}

function describe({ workers, reason, failovers, seconds, ...counts }) {
  const stages = STAGES.filter((stage) => stage in seconds);
  return [
    `${workers.join(" → ")} (${reason})${failovers ? `, failovers: ${failovers}` : ""}`,
    `${counts.prompt_tokens} tokens in (${counts.cached_tokens} cached), ${counts.completion_tokens} out`,
    `First token after ${duration(seconds.first_token)}: ` +
      stages.map((stage) => `${stage} ${duration(seconds[stage])}`).join(", "),
  ];
}
