// The page at /docs: each route of openapi.json with its schemas, and a form that calls it.

import { byId, call, element } from "./common.js";

const LIMITS = ["default", "minimum", "exclusiveMinimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"];

// A schema's alternatives, and for an event's data those of the JSON inside it.
const options = (schema) =>
  schema.anyOf?.flatMap(options) ?? (schema.contentSchema ? options(schema.contentSchema) : [schema]);

function typeName(schema) {
  const names = options(schema).map((each) => {
    if (each.enum) return each.enum.map((value) => JSON.stringify(value)).join(" | ");
    return each.items ? `[${typeName(each.items)}]` : (each.title ?? each.type ?? "any");
  });
  return names.join(" | ");
}

const objectsIn = (schema) =>
  options(schema).flatMap((each) => (each.items ? objectsIn(each.items) : each.properties ? [each] : []));

// What is inside is built when it is first opened: the schemas have thousands of fields in all.
function folded(summary, build) {
  const details = element("details", {}, element("summary", {}, ...summary));
  details.addEventListener("toggle", () => details.append(...build()), { once: true });
  return details;
}

function fields(schema) {
  return objectsIn(schema).map((object) => {
    const rows = Object.entries(object.properties).map(([name, inner]) => {
      const limits = LIMITS.flatMap((limit) => {
        const owner = [inner, ...options(inner)].find((each) => (each[limit] ?? null) !== null);
        return owner ? [`${limit} ${JSON.stringify(owner[limit])}`] : [];
      });
      const notes = [typeName(inner), ...(object.required?.includes(name) ? ["required"] : []), ...limits];
      const line = [element("code", {}, name), " ", element("small", {}, notes.join(", "))];
      return element("li", {}, ...(objectsIn(inner).length ? [folded(line, () => fields(inner))] : line));
    });
    return element("ul", {}, ...rows);
  });
}

const bodies = (title, content = {}) =>
  Object.entries(content).flatMap(([type, { schema }]) => [element("h2", {}, `${title}: ${type}`), ...fields(schema ?? {})]);

function trial(method, path, takesBody) {
  const target = element("input", { "aria-label": "Path", value: path });
  const body = element("textarea", { "aria-label": "Body", rows: 4 }, "{}");
  const [send, answer] = [element("button", {}, "Send"), element("pre", {})];
  send.addEventListener("click", async () => {
    const key = byId("key").value.trim();
    try {
      const headers = key ? { Authorization: `Bearer ${key}` } : {};
      const response = await fetch(`.${target.value}`, { method, headers, body: takesBody ? body.value : null });
      answer.textContent = `${response.status}\n${await response.text()}`;
    } catch (error) {
      answer.textContent = error.message;
    }
  });
  return [element("h2", {}, "Try it"), target, ...(takesBody ? [body] : []), send, answer];
}

try {
  const { paths } = await (await call("openapi.json")).json();
  const sections = new Map();
  for (const [path, methods] of Object.entries(paths)) {
    for (const [verb, { tags: [tag] = ["Other"], requestBody, responses }] of Object.entries(methods)) {
      const method = verb.toUpperCase();
      if (!sections.has(tag)) sections.set(tag, element("section", {}, element("h2", {}, tag)));
      const build = () => [
        ...bodies("Request", requestBody?.content),
        ...bodies("Answer", responses[200]?.content),
        ...bodies("Error", responses.default?.content),
        ...trial(method, path, Boolean(requestBody)),
      ];
      sections.get(tag).append(folded([element("code", {}, `${method} ${path}`)], build));
    }
  }
  byId("routes").append(...sections.values());
} catch (error) {
  byId("notice").textContent = error.message;
}
