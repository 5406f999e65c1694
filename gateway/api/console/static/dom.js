// Builds elements. Strings become text nodes, so nothing from the server is ever read as HTML.

export const find = (selector) => document.querySelector(selector);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Set an element's text only if it differs, so that a screen reader says it once. */
export function setText(element, text) {
  if (element.textContent !== text) {
    element.textContent = text;
  }
}

/** Return a bar of parts, each {name, value, color}, with a legend that gives their figures. */
export function stackedBar(title, parts, format) {
  const segments = parts
    .filter((part) => part.value > 0)
    .map((part) => {
      const segment = html("span", { class: part.color });
      segment.style.flexGrow = 1000 * part.value;
      return segment;
    });
  return html(
    "div",
    { class: "stack" },
    html("span", { class: "quiet" }, title),
    html("div", { class: "bar", "aria-hidden": "true" }, segments),
    legend(parts.map((part) => ({ ...part, name: `${part.name} ${format(part.value)}` }))),
  );
}

export function legend(entries) {
  const items = entries.map(({ name, color }) => html("li", {}, html("i", { class: color }), name));
  return html("ul", { class: "legend" }, items);
}
