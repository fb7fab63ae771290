// Holds what the page shows, and keeps it in step with the server, which has all labels and all logic.
import { about, call, shownName } from "./api.js";
import { byId, number, say } from "./dom.js";
import { Grid } from "./grid.js";
import { drawClasses, drawProgress } from "./overview.js";
import { drawViewer } from "./viewer.js";

const PAGE = 60; // The number of photos that a gallery shows at once.
const PAUSE_MS = 400; // The whole pile is scored again once no label has come for this long.

export class Session {
  classes = [];
  unsaved = 0; // The number of changes that the server has not confirmed yet.
  // The open gallery. A name of null stands for the suggestions.
  view = { name: null, labelled: false, photos: [], start: 0 };
  grid = new Grid({
    view: () => this.viewLarge(),
    confirm: (answer) => this.confirm([answer]),
    change: () => this.#drawControls(),
  });
  #skipped = new Set(); // Suggested photos that the user passed over.
  #saving = Promise.resolve(); // Changes are sent one after another, so that they arrive in order.
  #changes = 0; // Counts changes, so that an answer from before the latest one can be ignored.
  #openings = 0; // Does the same for galleries.
  #refreshing = false;
  #rescoring = false;
  #pause;

  /** Shows a class's gallery, or the suggestions if `name` is null. */
  async open(name, labelled = false) {
    const opening = ++this.#openings;
    this.view = { name, labelled, photos: [], start: 0 };
    this.grid.busy = true;
    this.#drawHeading();
    await this.#saving;
    if (name === null) {
      let answers = await call("suggest", { skipped: [...this.#skipped] });
      if (!answers.length && this.#skipped.size) {
        this.#skipped.clear();
        answers = await call("suggest");
      }
      if (opening === this.#openings) this.#show(answers);
    } else {
      const photos = await call("gallery", { name, labelled });
      if (opening !== this.#openings) return;
      this.view.photos = photos;
      await this.#turnTo(0);
    }
    await this.refreshProgress();
  }

  /** Opens the gallery that lies `step` places further down the list. */
  openNeighbour(step) {
    const names = [null, ...this.classes.map(({ name }) => name)];
    return this.open(names.at((names.indexOf(this.view.name) + step) % names.length));
  }

  next() {
    const { name, labelled, photos, start } = this.view;
    if (name !== null) return start + PAGE < photos.length ? this.#turnTo(start + PAGE) : this.open(name, labelled);
    for (const answer of this.grid.answers) if (!answer.label) this.#skipped.add(answer.photo);
    return this.open(null);
  }

  previous() {
    if (this.view.start) return this.#turnTo(this.view.start - PAGE);
  }

  viewLarge() {
    if (!this.grid.current) return;
    byId("viewer").showModal();
    this.#drawControls();
  }

  /** Labels the selected photos, or removes their labels if `name` is null. */
  label(name) {
    return this.#setLabels(this.#targets.map(({ photo }) => [photo, name]));
  }

  /** Labels each photo with the guess that is shown for it. */
  confirm(answers = this.#targets) {
    return this.#setLabels(answers.filter(({ guess }) => guess).map(({ photo, guess }) => [photo, guess]));
  }

  async addClass(name) {
    await this.#change("add_class", { name });
  }

  async renameClass(name) {
    const renamed = await this.#change("rename_class", { old: this.view.name, new: name });
    await this.open(renamed, this.view.labelled);
  }

  async removeClass() {
    await this.#change("remove_class", { name: this.view.name });
    await this.open(null);
  }

  async undo() {
    const photos = await this.#change("undo");
    const place = this.grid.answers.findIndex(({ photo }) => photos.includes(photo));
    const { name } = this.view;
    if (name !== null && !this.classes.some((each) => each.name === name)) await this.open(null);
    else if (place >= 0) this.grid.moveTo(place);
    else if (name !== null) await this.open(name, this.view.labelled);
    else if (photos.length) this.#show(await call("answers", { photos: photos.slice(0, PAGE) }));
    say("The last change was undone.");
  }

  /** Fetches the shown photos' answers. One request runs at a time, and is repeated if it came too early. */
  async refreshAnswers() {
    if (this.#refreshing) return;
    this.#refreshing = true;
    try {
      let changes, answers;
      do {
        changes = this.#changes;
        await this.#saving;
        answers = await call("answers", { photos: this.grid.answers.map(({ photo }) => photo) });
      } while (changes !== this.#changes);
      this.grid.update(answers);
    } finally {
      this.#refreshing = false;
    }
  }

  /** Shows the latest counts at once, and asks for current ones after a pause. */
  async refreshProgress() {
    const progress = await call("progress", { wait: false });
    this.classes = progress.classes;
    drawProgress(progress);
    this.#drawHeading();
    clearTimeout(this.#pause);
    if (!progress.is_current) this.#pause = setTimeout(() => this.#rescore(), PAUSE_MS);
  }

  get #targets() {
    if (this.grid.busy) return [];
    return byId("viewer").open ? [this.grid.current] : this.grid.targets;
  }

  async #rescore() {
    if (this.#rescoring) return;
    this.#rescoring = true;
    try {
      await call("progress");
    } finally {
      this.#rescoring = false;
    }
    await Promise.all([this.refreshProgress(), this.refreshAnswers()]);
  }

  async #setLabels(labels) {
    if (!labels.length) return;
    const { grid } = this;
    const given = new Map(labels);
    const before = grid.answers;
    const opening = this.#openings;
    // The page shows the labels and moves on at once, so that the next key goes to the next photo.
    const changed = before.filter(({ photo }) => given.has(photo));
    grid.update(changed.map((answer) => ({ ...answer, label: given.get(answer.photo), guess: null, ranking: [] })));
    grid.select([]);
    const open = [...grid.answers.keys()].filter((place) => !grid.answers[place].label);
    if (labels[0][1] !== null) grid.moveTo(open.find((place) => place > grid.cursor) ?? open[0] ?? grid.cursor);
    try {
      await this.#change("label", { labels });
    } catch (error) {
      grid.update(changed);
      if (opening === this.#openings) grid.moveTo(before.indexOf(changed[0]));
      throw error;
    }
    const finished = !open.length && changed.some(({ label }) => !label);
    if (finished && opening === this.#openings) await this.next();
  }

  /** Sends a change, and then fetches what it has altered. */
  async #change(action, parameters) {
    this.#changes++;
    this.unsaved++;
    clearTimeout(this.#pause);
    const sent = this.#saving.then(() => call(action, parameters));
    this.#saving = sent.catch(() => {}).then(() => this.unsaved--);
    const result = await sent;
    this.refreshAnswers();
    await this.refreshProgress();
    return result;
  }

  async #turnTo(start) {
    const opening = ++this.#openings;
    this.view.start = start;
    this.grid.busy = true;
    await this.#saving;
    const answers = await call("answers", { photos: this.view.photos.slice(start, start + PAGE) });
    if (opening === this.#openings) this.#show(answers);
  }

  #show(answers) {
    if (!answers.length) byId("viewer").close();
    this.grid.show(answers);
    document.querySelector("main").scrollTop = 0;
    this.#drawHeading();
  }

  #drawHeading() {
    const { name, labelled, photos, start } = this.view;
    const counts = this.classes.find((each) => each.name === name);
    drawClasses(this.classes, name, { open: (other) => this.open(other), label: (other) => this.label(other) });
    byId("title").textContent = name === null ? "Suggested photos" : shownName(name);
    byId("hint").textContent = this.#hint;
    byId("class-buttons").hidden = !counts;
    if (counts) {
      byId("show-guessed").textContent = `${number(counts.guessed)} guessed`;
      byId("show-labelled").textContent = `${number(counts.labelled)} labelled`;
      byId("show-guessed").ariaPressed = String(!labelled);
      byId("show-labelled").ariaPressed = String(labelled);
      byId("open-rename").hidden = name === about.no_class || counts.of_support;
    }
    byId("empty").hidden = this.grid.busy || this.grid.answers.length > 0;
    byId("empty").textContent = name === null ? "Nothing is left to suggest. Save the results." : "No photo is here.";
    byId("pager").hidden = photos.length <= PAGE;
    byId("previous").disabled = !start;
    const end = Math.min(start + PAGE, photos.length);
    byId("position").textContent = `${number(start + 1)} to ${number(end)} of ${number(photos.length)}`;
  }

  get #hint() {
    const { name, labelled } = this.view;
    if (!this.grid.busy && !this.grid.answers.length) return "";
    if (name !== null && labelled) return "The labels that the classifier most doubts come first.";
    if (name !== null) return "The doubtful come first. Correct the wrong ones, then select all and confirm.";
    if (this.grid.answers.some(({ guess }) => guess)) return "Confirm or correct these. They teach the most.";
    return "Type the class of the outlined photo, or press its number. Guesses begin once two classes have a photo.";
  }

  #drawControls() {
    const { grid } = this;
    const count = grid.selected.size;
    byId("label-count").textContent = count ? `Label ${number(count)}` : "Label";
    byId("confirm").disabled = !grid.targets.some(({ guess }) => guess);
    for (const id of ["label-count", "no-class", "select-all"]) byId(id).disabled = !grid.current;
    byId("hint").textContent = this.#hint;
    if (byId("viewer").open && grid.current) drawViewer(grid.current, (name) => this.label(name));
  }
}
