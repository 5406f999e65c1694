// The API's page: draws /openapi.json, with a schema's fields unfolding as they are opened.

import { getJson, watchKeys } from "./api.js";
import { find, html, setText } from "./dom.js";

const LIMITS = {
  minimum: "from",
  exclusiveMinimum: "above",
  maximum: "at most",
  exclusiveMaximum: "below",
  default: "default",
};

let schemas = {};

async function load() {
  try {
    const api = await getJson("openapi.json");
    schemas = api.components.schemas;
    const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => drawRoute(method, path, operation)),
    );
    find("#routes").replaceChildren(...routes);
    setText(find("#summary"), `These are the routes of version ${api.info.version}, from /openapi.json.`);
  } catch (error) {
    find("#keys").open = error.status === 401;
    setText(find("#summary"), `The OpenAPI document cannot be read: ${error.message}`);
  }
}

/** Return a `details` element whose content is made when it opens. Schemas may be recursive. */
function folded(className, summary, drawContent) {
  const details = html("details", { class: className }, html("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(...drawContent().filter(Boolean)), { once: true });
  return details;
}

function drawRoute(method, path, operation) {
  const summary = [
    html("code", {}, html("b", {}, method.toUpperCase()), ` ${path}`),
    html("span", { class: "quiet" }, operation.description?.split("\n")[0]),
  ];
  const parts = {
    Request: operation.requestBody,
    Reply: operation.responses["200"],
    Error: operation.responses.default,
  };
  return folded("card route", summary, () => [
    html("p", { class: "quiet" }, `Key: ${operation.tags?.[0] ?? "API key"}.`),
    ...Object.entries(parts).flatMap(([title, part]) => (part ? drawPart(title, part) : [])),
  ]);
}

function drawPart(title, { content, description }) {
  const schema = content["application/json"]?.schema;
  return [
    html("h2", {}, title),
    content["text/event-stream"] && html("p", {}, description),
    ...(schema ? drawObjects(schema) : [html("p", {}, Object.keys(content).join(", "))]),
  ];
}

const nameOf = (reference) => reference.split("/").at(-1);
const resolve = (schema) => (schema.$ref ? schemas[nameOf(schema.$ref)] : schema);
const variantsOf = (schema) => schema.anyOf ?? schema.oneOf;

/** Return the schemas with fields that a value may be, or may hold in a list or a map. */
function objectsIn(reference) {
  const schema = resolve(reference);
  if (schema.properties) {
    return [schema];
  }
  const inner = variantsOf(schema) ?? [schema.items, schema.additionalProperties];
  return [...new Set(inner.filter((part) => part instanceof Object).flatMap(objectsIn))];
}

function typeName(schema) {
  if (schema.$ref) {
    return resolve(schema).properties ? nameOf(schema.$ref) : typeName(resolve(schema));
  }
  if ("const" in schema || schema.enum) {
    return (schema.enum ?? [schema.const]).map((value) => JSON.stringify(value)).join(" | ");
  }
  if (variantsOf(schema)) {
    return [...new Set(variantsOf(schema).map(typeName))].join(" | ");
  }
  if (schema.items) {
    return `[${typeName(schema.items)}]`;
  }
  if (schema.additionalProperties instanceof Object) {
    return `{string: ${typeName(schema.additionalProperties)}}`;
  }
  return schema.type ?? "any";
}

function drawObjects(schema) {
  return objectsIn(schema).map((object) => {
    const fields = Object.entries(object.properties).map(([name, field]) =>
      html("li", {}, drawField(name, field, object.required?.includes(name))),
    );
    const about = [object.title, object.description].filter(Boolean).join(": ");
    return html("div", { class: "schema" }, html("p", { class: "quiet" }, about), html("ul", {}, fields));
  });
}

/** The limits of a 64-bit integer are not, since JavaScript would round them. */
function isWorthShowing(value) {
  return value !== undefined && value !== null && !(Math.abs(value) > Number.MAX_SAFE_INTEGER);
}

function drawField(name, field, isRequired) {
  const bounded = Object.assign({}, ...(variantsOf(field) ?? []), field);
  const limits = Object.entries(LIMITS)
    .filter(([keyword]) => isWorthShowing(bounded[keyword]))
    .map(([keyword, word]) => `${word} ${JSON.stringify(bounded[keyword])}`);
  const notes = [isRequired && "required", ...limits, field.description].filter(Boolean);
  const line = [
    html("code", {}, html("b", {}, name), ` ${typeName(field)}`),
    html("span", { class: "quiet" }, notes.join(", ")),
  ];
  return objectsIn(field).length ? folded("field", line, () => drawObjects(field)) : line;
}

watchKeys(load);
load();
