// All of the runs: starting and stopping them, keeping them, and choosing which are on view.

import { runName } from "./captions.js";
import { Refusal } from "./client.js";
import { byId, counted, throttled } from "./dom.js";
import { say, showBanner } from "./messages.js";
import { Output } from "./output.js";
import { fillBranch, fillRun, newBranch, newRun } from "./run.js";
import { showRunList } from "./run_list.js";
import { deleteRuns, loadChoices, loadSummaries, oldestFirst, saveRun, watchOtherTabs } from "./store.js";

const SAVE_MILLISECONDS = 2000; // between two saves of a run that is streaming
const DRAW_MILLISECONDS = 40; // between two drawings of it, since each lays out all its tokens

export class Experiment {
  #runs = []; // oldest first; one from an earlier visit has no `choices` until it is opened
  #running; // { run, controller, end }
  #viewCount = 0; // how many views have been asked for, so that one which loads slowly cannot replace a later one
  #model;
  #address;
  #output;
  #listActions;
  #updateSoon = throttled(() => this.#output.update(), DRAW_MILLISECONDS);

  /** `reporting` turns an action into a handler that shows its errors. `reuse` puts a run's settings in the form. */
  constructor(model, address, { reporting, reuse }) {
    this.#model = model;
    this.#address = address;
    this.#output = new Output({
      branch: reporting((...place) => this.#branch(...place)),
      canBranch: (run) => run.model === this.#model,
      close: (run) => this.#show(this.#output.runs.filter((each) => each !== run)),
      isRunning: (run) => this.#running?.run === run,
      remove: reporting((run) => this.#remove([run])),
      reuse,
    });
    this.#listActions = {
      open: reporting((run) => this.#open([run])),
      compare: reporting((run) => this.#open([run, this.#output.runs.at(-1)])),
    };
  }

  async load() {
    watchOtherTabs((summary) => this.#adopt(summary), (ids) => this.#forget(ids));
    try {
      this.#runs = await loadSummaries();
    } catch {
      showBanner("This browser blocks the page's storage, so runs will last only until the page is left.");
    }
  }

  /** Shows the runs that the history entry had on view. */
  async restore() {
    await this.#open(this.#runs.filter(({ id }) => this.#address.shown.includes(id)));
  }

  /** `given` is what `Form.read` gave. */
  async start(given) {
    const run = newRun(given, this.#nextNumber());
    await this.#drive(run, [run], (signal) => fillRun(run, signal));
  }

  stop() {
    if (!this.#running) return;
    this.#running.controller.abort();
    this.#running.end({ finish: "abort" });
    say("Stopped");
  }

  async removeAll() {
    if (confirm(`Delete ${counted(this.#runs.length, "run")} from this browser?`)) await this.#remove(this.#runs);
  }

  async #branch(parent, choice, position, id) {
    const run = newBranch(parent, choice, position, this.#nextNumber());
    await this.#drive(run, [parent, run], (signal) => fillBranch(run, id, signal));
  }

  #nextNumber() {
    return this.#runs.reduce((most, { number }) => Math.max(most, number), 0) + 1;
  }

  /** Shows a run at once, and fills it. A run that the server refuses is taken back, and leaves the view as it was. */
  async #drive(run, shown, fill) {
    this.stop();
    const [before, controller] = [this.#output.runs, new AbortController()];
    const save = throttled(() => this.#save(run), SAVE_MILLISECONDS);
    const end = (ending) => this.#end(run, ending, save);
    this.#running = { run, controller, end };
    this.#runs.push(run);
    this.#address.runStarted(shown.map(({ id }) => id));
    this.#show(shown);
    showBusy();
    let hasBegun = false;
    try {
      for await (const _ of fill(controller.signal)) {
        hasBegun = true;
        save();
        this.#updateSoon();
      }
      controller.signal.throwIfAborted();
      end();
      say(`${runName(run)} is done`);
    } catch (error) {
      if (controller.signal.aborted) return;
      if (hasBegun) end({ finish: "error", reason: error.message });
      else this.#takeBack(run, before);
      if (!hasBegun || !(error instanceof Refusal)) throw error;
      say(`${runName(run)} failed`);
    }
  }

  /** `ending` is for the choices that have none of their own. */
  #end(run, ending, save) {
    for (const choice of run.choices) choice.ending ??= ending;
    this.#running = undefined;
    showIdle();
    this.#output.update();
    save.cancel();
    this.#save(run);
  }

  #takeBack(run, before) {
    this.#running = undefined;
    showIdle();
    this.#runs = this.#runs.filter((each) => each !== run);
    if (!this.#output.runs.includes(run)) return this.#showList(); // the user has moved on to another view
    this.#address.runRefused();
    this.#show(before.filter((each) => this.#runs.includes(each)));
  }

  async #save(run) {
    try {
      await saveRun(run);
    } catch (error) {
      showBanner(`${runName(run)} will last only until the page is left, since the browser would not store it (${error}).`);
    }
  }

  async #open(runs) {
    const count = ++this.#viewCount;
    for (const run of runs) {
      // One that was unfinished when it was loaded may have gone on in another tab.
      const isCurrent = run === this.#running?.run || run.choices?.every(({ ending }) => ending);
      if (!isCurrent) run.choices = await loadChoices(run.id);
    }
    if (count === this.#viewCount) this.#show(runs.filter(({ choices }) => choices).sort(oldestFirst));
  }

  async #remove(runs) {
    if (runs.includes(this.#running?.run)) this.stop();
    const ids = runs.map(({ id }) => id);
    await Promise.all([this.#forget(ids), deleteRuns(ids)]);
  }

  /** Lists a run that another tab has made. */
  #adopt(summary) {
    if (this.#runs.some(({ id }) => id === summary.id)) return;
    this.#runs = [...this.#runs, summary].sort(oldestFirst);
    this.#showList();
  }

  /** Takes deleted runs off the page. One that is streaming in this tab stays, since it will be saved again. */
  async #forget(ids) {
    const stays = (run) => !ids.includes(run.id) || run === this.#running?.run;
    this.#runs = this.#runs.filter(stays);
    const left = this.#output.runs.filter(stays);
    if (this.#runs.length && left.length === this.#output.runs.length) this.#showList();
    else await this.#open(left.length ? left : this.#runs.slice(-1));
  }

  #show(runs) {
    const focused = document.activeElement;
    this.#viewCount++;
    this.#output.show(runs);
    this.#showList();
    this.#address.viewChanged(runs.map(({ id }) => id));
    if (this.#running) say(`Generating ${runName(this.#running.run).toLowerCase()}…`);
    rescueFocus(focused);
  }

  #showList() {
    showRunList(this.#runs, this.#output.runs, this.#listActions);
  }
}

/** If the element that had the focus is gone, as a branch's button is, the keyboard goes on from the newest pane. */
function rescueFocus(focused) {
  const hasSuccessor = document.activeElement !== focused && document.activeElement !== document.body;
  if (focused.checkVisibility() || hasSuccessor) return;
  (byId("panes").lastChild ?? byId("run")).focus({ preventScroll: true });
}

function showIdle() {
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = true;
  say("");
}

function showBusy() {
  byId("stop").disabled = false;
  byId("run-list").scrollLeft = 0;
  // A run may be begun from far down the page: by Enter in a field on a phone, or from the table.
  const { top, bottom } = byId("actions").getBoundingClientRect();
  const isHidden = top < byId("main").offsetTop - scrollY || top < 0 || bottom > innerHeight / 2;
  if (isHidden) byId("actions").scrollIntoView({ block: "start" });
}
