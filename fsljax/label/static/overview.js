// Draws the progress in the header, and the list of classes.
import { about, shownName } from "./api.js";
import { byId, element, number, percent } from "./dom.js";

export const NUMBER_KEYS = 9; // This many classes have a key of their own.
// Until this many guesses were checked, classes are likely to be missing, and the scores promise too much.
const SETTLED = 20;

export function drawProgress(progress) {
  const [right, asked] = progress.recent;
  const sentences = [];
  if (asked) sentences.push(`Guessed right before you labelled: ${right} of the last ${asked}.`);
  if (progress.expected_accuracy !== null && asked >= SETTLED) {
    const share = Math.min(progress.expected_accuracy, 0.99);
    sentences.push(`By the scores, about ${percent(share)} of the rest are right.`);
  }
  byId("progress").textContent = `${number(progress.labelled)} of ${number(progress.photos)} labelled`;
  byId("accuracy").textContent = sentences.join(" ");
  byId("outside").hidden = !progress.last_change_is_outside;
  byId("outside").textContent = `Another program has saved the file, ${progress.last_change}. Undo takes that back.`;
  byId("undo").disabled = !progress.last_change;
  byId("undo").title = progress.last_change ? `Undo ${progress.last_change}` : "";
  byId("classes").ariaBusy = String(!progress.is_current);
}

/** Draws the classes. `shown` is the open gallery's, and `on` has the callbacks `open(name)` and `label(name)`. */
export function drawClasses(classes, shown, on) {
  const list = byId("classes");
  const names = classes.map(({ name }) => name);
  // The rows are rebuilt only if the classes change, so that a button keeps its focus.
  if (list.dataset.names !== JSON.stringify(names)) {
    list.dataset.names = JSON.stringify(names);
    list.replaceChildren(row(null, "Suggested photos", on), ...names.map((name, place) => classRow(name, place, on)));
    const own = names.filter((name) => name !== about.no_class);
    byId("class-names").replaceChildren(...own.map((value) => element("option", { value })));
  }
  [null, ...classes].forEach((counts, place) => {
    const button = list.children[place].querySelector(".open");
    const isShown = (counts?.name ?? null) === shown;
    if (isShown && button.ariaCurrent === "false") button.scrollIntoView({ block: "nearest" });
    button.ariaCurrent = String(isShown);
    if (!counts) return;
    button.querySelector("b").textContent = `✓${number(counts.labelled)}`;
    button.querySelector(".guessed").textContent = ` +${number(counts.guessed)}`;
    button.title = `${number(counts.labelled)} labelled, and ${number(counts.guessed)} guessed`;
  });
}

function row(name, text, on) {
  const counts = element("span", { className: "counts" }, element("b"), element("span", { className: "guessed" }));
  const open = element("button", { className: "open", onclick: () => on.open(name) }, element("span", {}, text), counts);
  return element("li", {}, open);
}

function classRow(name, place, on) {
  const node = row(name, shownName(name), on);
  const key = name === about.no_class ? "0" : place < NUMBER_KEYS ? String(place + 1) : "+";
  const title = `Label as ${shownName(name)}`;
  node.prepend(element("button", { className: "key", title, ariaLabel: title, onclick: () => on.label(name) }, key));
  return node;
}
