// Every text reaches the page as a text node, so no file or class name is ever read as markup.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(find("svg").namespaceURI, tag), attributes, children);
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(action, ...children) {
  const node = element("button", {}, ...children);
  node.addEventListener("click", action);
  return node;
}

/** Put a text in an element, which is hidden while there is none. */
export function showText(selector, text) {
  const node = find(selector);
  node.hidden = !text;
  if (node.textContent !== text) node.textContent = text;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
