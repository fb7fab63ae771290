// Builds elements and shows messages. Names only ever become text nodes or attributes, and never markup.

export const byId = (id) => document.getElementById(id);
export const number = (count) => count.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

let hiding;

/** Shows a message above everything, dialogs included. An error stays for longer. */
export function say(text, isError = false) {
  const message = byId("message");
  message.textContent = text;
  message.classList.toggle("error", isError);
  message.togglePopover(false);
  message.togglePopover(true);
  clearTimeout(hiding);
  hiding = setTimeout(() => message.togglePopover(false), isError ? 10000 : 3000);
}
