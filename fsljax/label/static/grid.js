// The grid of photos, with its cursor and its selection. Photos keep their places while answers change.
import { about, shownName } from "./api.js";
import { byId, element, percent } from "./dom.js";

const DOUBTFUL = 0.8; // A lower score is highlighted.

/** Returns a card that shows a photo above the given caption and its short name. */
export function card(answer, caption) {
  const name = element("span", { className: "name", title: answer.name }, answer.name.split("/").pop());
  const picture = element("img", { src: `small/${answer.photo}`, alt: answer.name, loading: "lazy" });
  return element("figure", { className: "card" }, picture, element("figcaption", {}, caption, name));
}

export class Grid {
  answers = [];
  cursor = 0;
  selected = new Set(); // Places in `answers`.
  #node = byId("grid");

  /** `on` has the callbacks `view()`, `confirm(answer)` and `change()`. */
  constructor(on) {
    this.on = on;
  }

  get current() {
    return this.answers[this.cursor];
  }

  /** The photos that an action applies to. */
  get targets() {
    const places = this.selected.size ? [...this.selected].sort((a, b) => a - b) : [this.cursor];
    return places.map((place) => this.answers[place]).filter(Boolean);
  }

  get columns() {
    return getComputedStyle(this.#node).gridTemplateColumns.split(" ").length;
  }

  get busy() {
    return this.#node.ariaBusy === "true";
  }

  set busy(value) {
    this.#node.ariaBusy = String(value);
  }

  show(answers) {
    this.answers = answers;
    this.selected.clear();
    this.#node.replaceChildren(...answers.map((answer, place) => this.#card(answer, place)));
    this.busy = false;
    this.moveTo(0);
  }

  /** Takes newer answers for any of the photos that are shown. */
  update(answers) {
    const newer = new Map(answers.map((answer) => [answer.photo, answer]));
    this.answers = this.answers.map((answer) => newer.get(answer.photo) ?? answer);
    this.#draw();
  }

  moveTo(place, { select = false } = {}) {
    const from = this.cursor;
    this.cursor = Math.max(0, Math.min(place, this.answers.length - 1));
    if (select) {
      for (let at = Math.min(from, this.cursor); at <= Math.max(from, this.cursor); at++) this.selected.add(at);
    }
    this.#draw();
    if (!document.activeElement.matches("form input")) this.focus();
  }

  focus() {
    const node = this.#node.children[this.cursor];
    node?.focus({ preventScroll: true });
    node?.scrollIntoView({ block: "nearest" });
  }

  /** Selects exactly these places. */
  select(places) {
    this.selected = new Set(places);
    this.#draw();
  }

  toggle(place) {
    if (!this.selected.delete(place)) this.selected.add(place);
    this.moveTo(place);
  }

  #card(answer, place) {
    const onclick = () => {
      this.moveTo(place);
      this.on.confirm(this.answers[place]);
    };
    const node = card(answer, element("button", { className: "answer", tabIndex: -1, onclick }));
    const box = element("input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${answer.name}` });
    node.append(box);
    node.onclick = (event) => {
      if (event.target.closest(".answer")) return;
      if (event.shiftKey) return this.moveTo(place, { select: true });
      if (event.target === box || event.ctrlKey || event.metaKey) return this.toggle(place);
      this.moveTo(place);
      if (event.target.matches("img")) this.on.view();
    };
    return node;
  }

  #draw() {
    this.answers.forEach(({ label, guess, ranking }, place) => {
      const node = this.#node.children[place];
      const button = node.querySelector(".answer");
      const score = guess && guess !== about.no_class ? ranking[0][1] : null;
      const text = label ? `✓ ${shownName(label)}` : guess ? `${shownName(guess)}?` : "No guess yet";
      const shownScore = element("span", { className: "score" }, score === null ? "" : percent(score));
      // Replacing a button's content between the press and the release of the mouse would swallow the click.
      if (button.textContent !== text + shownScore.textContent) button.replaceChildren(text, shownScore);
      button.disabled = !guess;
      button.title = guess ? "Confirm this guess" : "";
      node.tabIndex = place === this.cursor ? 0 : -1;
      node.ariaCurrent = String(place === this.cursor);
      node.classList.toggle("labelled", Boolean(label));
      node.classList.toggle("doubtful", score !== null && score < DOUBTFUL);
      node.classList.toggle("selected", this.selected.has(place));
      node.querySelector("input").checked = this.selected.has(place);
    });
    this.on.change();
  }
}
