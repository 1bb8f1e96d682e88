// Everything on the page is built from nodes, so text from a model or a user can only ever be text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function drawing(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const count = (number) => number.toLocaleString("en");

export const tokens = (number, kind = "token") => `${count(number)} ${kind}${number === 1 ? "" : "s"}`;

// A button that is only marked as disabled keeps its place and the keyboard's focus.
export const isEnabled = (button) => button.ariaDisabled !== "true";

export function setEnabled(button, enabled) {
  button.ariaDisabled = String(!enabled);
}
