// Connects the page's buttons, forms and keys to the session.
import { about, call, typedClass } from "./api.js";
import { byId, say } from "./dom.js";
import { NUMBER_KEYS } from "./overview.js";
import { Session } from "./session.js";

const session = new Session();
const { grid } = session;

function selectAll() {
  grid.select(grid.selected.size === grid.answers.length ? [] : grid.answers.keys());
}

function showLabelled(labelled) {
  if (session.view.name !== null) return session.open(session.view.name, labelled);
}

function openRename() {
  if (byId("class-buttons").hidden || byId("open-rename").hidden) return;
  const input = byId("rename-form").elements.name;
  byId("rename-title").textContent = input.value = session.view.name;
  byId("rename-submit").textContent = "Rename";
  byId("rename").showModal();
  input.select();
}

function openSave() {
  byId("saved").textContent = "";
  byId("save").showModal();
}

async function save(action) {
  const saved = Object.assign(byId("saved"), { className: "", textContent: "Saving…" });
  try {
    saved.textContent = await call(action);
  } catch (error) {
    Object.assign(saved, { className: "error", textContent: error.message });
  }
}

function typeClass() {
  byId("viewer").close();
  byId("label-as").elements.name.focus();
}

const BUTTONS = {
  undo: () => session.undo(),
  confirm: () => session.confirm(),
  next: () => session.next(),
  previous: () => session.previous(),
  "next-below": () => session.next(),
  "no-class": () => session.label(about.no_class),
  "select-all": selectAll,
  "show-guessed": () => showLabelled(false),
  "show-labelled": () => showLabelled(true),
  "open-rename": openRename,
  "open-save": openSave,
  "open-help": () => byId("help").showModal(),
  "remove-class": () => {
    byId("rename").close();
    return session.removeClass();
  },
};

// These keys also work while a photo is shown large.
const PHOTO_KEYS = {
  enter: () => session.confirm(),
  0: BUTTONS["no-class"],
  delete: () => session.label(null),
  backspace: () => session.label(null),
  arrowleft: (select) => grid.moveTo(grid.cursor - 1, { select }),
  arrowright: (select) => grid.moveTo(grid.cursor + 1, { select }),
  t: typeClass,
  v: () => (byId("viewer").open ? byId("viewer").close() : session.viewLarge()),
  z: BUTTONS.undo,
};
for (let place = 0; place < NUMBER_KEYS; place++) {
  PHOTO_KEYS[place + 1] = () => place < session.classes.length - 1 && session.label(session.classes[place].name);
}

const GRID_KEYS = {
  ...PHOTO_KEYS,
  arrowup: (select) => grid.moveTo(grid.cursor - grid.columns, { select }),
  arrowdown: (select) => grid.moveTo(grid.cursor + grid.columns, { select }),
  " ": () => grid.current && grid.toggle(grid.cursor),
  escape: () => grid.select([]),
  a: selectAll,
  n: BUTTONS.next,
  p: BUTTONS.previous,
  j: () => session.openNeighbour(1),
  k: () => session.openNeighbour(-1),
  l: () => showLabelled(!session.view.labelled),
  r: openRename,
  s: openSave,
  "?": BUTTONS["open-help"],
};

function onKey(event) {
  const key = event.key?.toLowerCase();
  const dialog = document.querySelector("dialog[open]");
  if (dialog && dialog.id !== "viewer") return;
  if (event.target.matches("form input")) {
    if (key === "escape") {
      event.target.blur(); // An empty gallery has no photo to take the focus.
      grid.focus();
    }
    return;
  }
  const pressesButton = event.target.matches("button") && (key === "enter" || key === " ");
  const isBrowsers = event.altKey || ((event.ctrlKey || event.metaKey) && (event.shiftKey || !"az".includes(key)));
  const action = (dialog ? PHOTO_KEYS : GRID_KEYS)[key];
  if (!action || pressesButton || isBrowsers) return;
  event.preventDefault();
  // A key that is held down would otherwise label photos that nobody has looked at.
  if (!event.repeat || key.startsWith("arrow")) action(event.shiftKey);
}

/** Calls `submit` with the text of a form's one field, which is then emptied. */
function onSubmit(id, submit) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    const { value } = event.target.elements.name;
    event.target.reset();
    submit(value);
  };
}

window.addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  grid.busy = false;
  say(event.reason.message, true);
});
document.addEventListener("keydown", onKey);
for (const [id, action] of Object.entries(BUTTONS)) byId(id).onclick = () => action();
for (const button of document.querySelectorAll("[data-save]")) button.onclick = () => save(button.dataset.save);
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
for (const code of document.querySelectorAll("[data-output]")) code.textContent = about.outputs[code.dataset.output];
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclose = () => document.activeElement.matches("main input") || grid.focus();
}
// After a click on a button, Enter should confirm a guess, and not press that button again.
for (const part of document.querySelectorAll("header, nav ul, .toolbar")) {
  part.addEventListener("click", (event) => event.detail && event.target.closest("button") && grid.focus());
}
onSubmit("label-as", (name) => {
  grid.focus();
  session.label(typedClass(name));
});
onSubmit("add-class", (name) => session.addClass(typedClass(name)));
onSubmit("rename-form", (name) => {
  byId("rename").close();
  session.renameClass(typedClass(name));
});
byId("rename-form").oninput = ({ target }) => {
  const merges = session.classes.some(({ name }) => name === target.value && name !== session.view.name);
  byId("rename-submit").textContent = merges ? "Merge" : "Rename";
};
window.addEventListener("beforeunload", (event) => session.unsaved && event.preventDefault());
// Another tab or program may have changed the labels.
window.addEventListener("focus", () => Promise.all([session.refreshProgress(), session.refreshAnswers()]));

byId("pile").textContent = about.pile.split("/").filter(Boolean).pop() ?? about.pile;
document.title = `${byId("pile").textContent} – fsljax label`;
session.refreshProgress().then(() => session.open(null));
