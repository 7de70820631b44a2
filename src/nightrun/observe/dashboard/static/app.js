// The page's entry point: it keeps the state, polls the server, and redraws.
//
// Each draw function gets a "scene": the state, with `focus` (the run whose details are shown), `shown` (the runs that
// are ticked) and the x `axis` that all charts share.
"use strict";

const POLL_MS = 1000;
const LONGEST_BACKOFF_MS = 5000;
const SMALLEST_ZOOM = 8; // steps
const JOURNALS = ["logbook", "validation", "evals", "answers"];
const PANELS = [drawHeadline, drawComparison, drawTimeline, drawLogbook, drawNodes, drawAnswers];
const CHARTS = [drawTraining, drawMetrics, drawEvals];

const state = {
  runs: [],
  now: 0,
  lost: null, // why the server cannot be read
  focusIndex: 0, // the run whose details are shown
  hidden: [],
  zoom: null,
  byData: false, // whether the x axis counts tokens or samples, and not steps
  log: null, // until it is chosen, the loss decides
  smoothing: Number(byId("smoothing").value),
  score: "", // the metric of the evaluation charts; each task's main one until one is chosen
  answersUntil: null,
};
let chartsAreStale = true;

const newRun = (index) => ({
  index,
  tone: seriesTone(index),
  steps: null,
  logbook: { lines: [], total: 0 },
  validation: { lines: [] },
  evals: { lines: [] },
  answers: { prompts: [] },
  loaded: {}, // for each part, the version of its file that was loaded
  loading: new Set(),
  nextLoadAt: {},
});

/** Runs can be compared by tokens only if all of them have tokens. */
const dataUnit = () => (state.runs.every(isLanguageModel) ? "tokens" : "samples");

/** The length of one of the run's steps on the x axis. */
const unitOf = (run) => (state.byData && (dataUnit() === "tokens" ? tokensPerStep : samplesPerStep)(run)) || 1;

function set(changes) {
  Object.assign(state, changes);
  chartsAreStale = true;
  loadWhatChanged();
  draw();
}

function zoom(range) {
  if (!range) return set({ zoom: null });
  const middle = (range[0] + range[1]) / 2;
  const half = Math.max(range[1] - middle, (SMALLEST_ZOOM / 2) * unitOf(state.runs[state.focusIndex]));
  set({ zoom: [Math.max(0, middle - half), middle + half] });
}

function sharedAxis(shown) {
  const lastStep = (run) =>
    Math.max(run.steps?.last_step ?? 0, run.status.step, run.validation.lines.at(-1)?.step ?? 0);
  const range = state.zoom ?? [0, Math.max(1, ...shown.map((run) => lastStep(run) * unitOf(run)))];
  return {
    range,
    zoom,
    isZoomed: Boolean(state.zoom),
    of: (run, step) => step * unitOf(run),
    tick: (x) => (range[1] < 1e4 || range[1] - range[0] < range[1] / 100 ? whole(x) : count(x, 5)),
    describe: (x) => (state.byData ? `${count(x, 5)} ${dataUnit()}` : `step ${whole(x)}`),
  };
}

function draw() {
  if (!state.runs.length) return fill(byId("notices"), state.lost && el("p.notice.bad", state.lost));
  const focus = state.runs[state.focusIndex];
  const shown = state.runs.filter((run) => !state.hidden.includes(run));
  const zoomTo = (step) =>
    zoom(
      [step - 150, Math.min(step + 150, Math.max(step, focus.steps?.last_step ?? 0))].map((end) => end * unitOf(focus)),
    );
  const scene = { ...state, focus, shown, axis: sharedAxis(shown), set, zoomTo };
  byId("unzoom").hidden = !state.zoom;
  fillIfChanged(byId("tokens"), dataUnit(), () => `By ${dataUnit()}`);
  byId("tokens").ariaPressed = state.byData;
  for (const panel of chartsAreStale ? [...PANELS, ...CHARTS] : PANELS) panel(scene);
  chartsAreStale = false;
}

let drawIsDue = false;

/** Draws once in the next frame, however many parts arrive before it. */
function drawSoon() {
  if (drawIsDue) return;
  drawIsDue = true;
  requestAnimationFrame(() => {
    drawIsDue = false;
    draw();
  });
}

/** One request at a time for each part, so that a slow one neither piles up nor holds back the others. */
async function load(run, part) {
  const range = part === "steps" &&
    state.zoom && [Math.floor(state.zoom[0] / unitOf(run)), Math.ceil(state.zoom[1] / unitOf(run))];
  const wanted = `${run.stamps[part]} ${range}`;
  // The server shares a machine with the training, so what is slow to work out is asked for less often.
  const isBackingOff = run.loaded[part]?.endsWith(` ${range}`) && performance.now() < run.nextLoadAt[part];
  if (run.loaded[part] === wanted || run.loading.has(part) || isBackingOff) return;
  run.loading.add(part);
  const began = performance.now();
  try {
    run[part] = await (part === "steps" ? source.steps(run.index, range) : source.journal(run.index, part));
    run.loaded[part] = wanted;
    run.nextLoadAt[part] = performance.now() + Math.min(LONGEST_BACKOFF_MS, 10 * (performance.now() - began));
    run.unreadable = null;
    chartsAreStale = true;
  } catch (error) {
    run.unreadable = error instanceof TypeError ? null : error.message; // a TypeError is the server's absence
    return; // the next poll tries again
  } finally {
    run.loading.delete(part);
    drawSoon();
  }
  load(run, part); // the zoom may have changed meanwhile
}

async function loadSketch(run) {
  const sketch = await source.sketch(run.index).catch(() => null);
  if (!sketch || run.steps) return;
  run.steps = sketch;
  chartsAreStale = true;
  drawSoon();
}

function loadWhatChanged() {
  for (const part of [...JOURNALS, "steps"]) state.runs.forEach((run) => load(run, part));
}

async function poll() {
  try {
    const { now, runs } = await source.overview();
    const names = (list) => JSON.stringify(list.map((run) => run.name));
    // Another dashboard may have taken over the address.
    if (names(runs) !== names(state.runs)) {
      Object.assign(state, { runs: runs.map((_, index) => newRun(index)), focusIndex: 0 });
      state.runs.forEach(loadSketch);
    }
    runs.forEach((summary, index) => Object.assign(state.runs[index], summary));
    Object.assign(state, { now, lost: null });
    loadWhatChanged();
  } catch {
    const shown = state.now ? ` This is how things stood at ${clock(state.now, { seconds: true })}.` : "";
    state.lost = `The dashboard's server does not answer.${shown} Start nightrun dashboard again, and the page goes on.`;
  }
  if (source.isLive) setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
  draw();
}

/** A browser may refuse storage, above all to a saved file. */
function stored(key, value) {
  try {
    return value ? localStorage.setItem(key, value) : localStorage.getItem(key);
  } catch {
    return null;
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  fill(byId("theme"), theme === "dark" ? "Light" : "Dark");
  set({});
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(stored("nightrun-theme") ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.onchange();
byId("theme").onclick = () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  stored("nightrun-theme", document.documentElement.dataset.theme);
};
byId("unzoom").onclick = () => zoom(null);
byId("log").onclick = ({ target }) => set({ log: target.ariaPressed !== "true" });
byId("tokens").onclick = () => set({ byData: !state.byData, zoom: null });
byId("smoothing").oninput = ({ target }) => set({ smoothing: Number(target.value) });
byId("score").onchange = ({ target }) => set({ score: target.value });
addEventListener("resize", drawSoon);
addEventListener("scroll", hideTooltip);
poll();
