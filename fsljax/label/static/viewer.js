// Shows one photo large, beside its nearest labelled photos.
import { about, call, shownName } from "./api.js";
import { byId, element, percent } from "./dom.js";
import { card } from "./grid.js";

let shown; // The answer that is drawn.

/** Draws the answer, unless it is drawn already. `label(name)` is called when the user chooses a class. */
export async function drawViewer(answer, label) {
  if (answer === shown) return;
  if (answer.photo !== shown?.photo) {
    byId("nearest").replaceChildren();
    Object.assign(byId("viewer-picture"), { src: `large/${answer.photo}`, alt: answer.name });
  }
  shown = answer;
  byId("viewer-name").textContent = answer.name;
  const choice = (name, text) => element("button", { onclick: () => label(name) }, text);
  byId("viewer-answers").replaceChildren(
    ...(answer.label ? [element("strong", {}, `✓ ${shownName(answer.label)}`), choice(null, "Remove the label")] : []),
    ...answer.ranking.map(([name, score]) => choice(name, `${name} (${percent(score)})`)),
    choice(about.no_class, shownName(about.no_class)),
  );
  const nearest = await call("nearest", { photo: answer.photo });
  if (answer !== shown) return;
  const cards = nearest.map((other) => card(other, element("span", { className: "answer" }, shownName(other.label))));
  byId("nearest").replaceChildren(...(cards.length ? cards : ["No other photo is labelled yet."]));
}
