// The top of the page: the run's state, what needs attention, and the latest figures.
"use strict";

const STATE_TONES = new Map([
  ["running", "good"],
  ["finished", "good"],
  ["stopped", "fault"],
  ["stalled", "bad"],
  ["failed", "bad"],
]);

const PHASE_TONES = new Map([
  ["starting", "note"],
  ["resuming", "fault"],
  ["recovering", "fault"],
  ["going_back", "guard"],
  ["stopping", "note"],
]);

function statePill({ status, words }) {
  const tone = (status.state === "running" && PHASE_TONES.get(status.phase)) || STATE_TONES.get(status.state);
  return el(`span.pill.${tone ?? "note"}`, capitalised(words?.activity ?? "unknown"));
}

const recentLoss = (status) => status.mean_loss ?? status.loss;

/** The latest validation on the current branch. A status from the first release may not name its step. */
function latestValidation({ status, validation }) {
  if (status.val_step != null) return { step: status.val_step, loss: status.val_loss };
  return validation.lines.at(-1) ?? (status.val_loss == null ? null : { loss: status.val_loss });
}

const validationText = (validated) => (validated && validated.loss == null ? "not finite" : lossText(validated?.loss));

function nextEvaluation({ next_eval_step, seconds_to_eval }) {
  const when = seconds_to_eval == null ? "" : `, in ${duration(seconds_to_eval)}`;
  return next_eval_step != null && `next at step ${whole(next_eval_step)}${when}`;
}

/** False for a run of a user's own task that has no tokens. */
const isLanguageModel = ({ settings }) => !("task.name" in settings) || "data.seq_len" in settings;
const samplesPerStep = ({ settings }) => Number(settings["train.batch_size"]) || null;
const isDpo = ({ settings }) => "dpo.beta" in settings;
const tokensPerStep = (run) => samplesPerStep(run) * Number(run.settings["data.seq_len"]) * (isDpo(run) ? 2 : 1) || null;

/** The unit that a run's data is counted in, how many of them a step has, and how many pass in a second. */
function throughputOf(run) {
  return isLanguageModel(run)
    ? { unit: "tokens", perStep: tokensPerStep(run), perSecond: run.status.tokens_per_s }
    : { unit: "samples", perStep: samplesPerStep(run), perSecond: run.status.samples_per_s };
}

function facts({ settings, status }) {
  const [layers, width] = [settings["model.n_layers"], settings["model.d_model"]];
  const workers =
    plural(status.workers.length, "worker") +
    (status.spares.length ? `, ${plural(status.spares.length, "spare")}` : "");
  const { unit, perStep } = throughputOf({ settings, status });
  return [
    settings["task.name"]?.split("/").at(-1),
    settings["model.preset"] ?? (layers && width && `${plural(Number(layers), "layer")} of width ${width}`),
    status.step && perStep && `${count(status.step * perStep)} ${unit} seen`,
    status.state === "running" && status.workers.length > 0 && workers,
    status.checkpoint_step && `checkpoint at step ${whole(status.checkpoint_step)}`,
    status.weights_sha256 && `weights ${status.weights_sha256.slice(0, 12)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function tile(label, value, below, unit) {
  const note = below instanceof Node ? below : el("div.muted", below || "\u00a0");
  return el("div.card.tile", el("div.muted.clipped", { title: label }, label), el("div.value", value, unit && [" ", el("small", unit)]), note);
}

function progressBar({ kept_step, total_steps }) {
  const bar = el("div");
  bar.style.width = `${total_steps ? (100 * kept_step) / total_steps : 0}%`;
  return el("div.progress", bar);
}

function costTile(status) {
  const hours = status.worker_hours ? figure(Math.max(0.01, status.worker_hours), 3) : null;
  if (status.cost_usd == null) {
    const title = "Set cluster.gpu_hour_price to see the cost in dollars.";
    const hint = el("div.muted.clipped", { title }, "no price is set");
    return tile("Worker-hours", hours ?? "–", hint);
  }
  const toCome = status.state === "running" && status.cost_left_usd != null;
  const note = toCome ? `${dollars(status.cost_left_usd)} to go` : hours && `${hours} worker-hours`;
  return tile("Cost", dollars(status.cost_usd), note);
}

function timeTile({ status, steps }, now) {
  if (["running", "stalled"].includes(status.state) || !steps?.timeline) {
    const end = status.seconds_left == null ? null : now + status.seconds_left;
    return tile("Time left", duration(status.seconds_left), end && `ends ${clock(end, { date: !isToday(end) })}`);
  }
  const { start, end } = steps.timeline;
  return tile("Time taken", duration(status.seconds_total ?? end - start), `until ${clock(end, { date: !isToday(end) })}`);
}

function aboutGoodput({ goodput, seconds_lost, seconds_total }) {
  return goodput != null && seconds_lost != null && `${cost(seconds_lost)} lost of ${cost(seconds_total)}`;
}

/** A task with no tokens has no MFU, so its first metric takes that place. In DPO that metric matters more. */
function mfuOrMetricTile(run) {
  const { status } = run;
  if (isLanguageModel(run) && !isDpo(run)) return tile("MFU", percent(status.mfu), status.mfu != null && "of peak FLOPS");
  const [name, value] = status.val_metrics[0] ?? status.metrics[0] ?? [];
  if (name == null) return tile("Samples seen", count(status.step * samplesPerStep(run)));
  return tile(name, lossText(value), status.val_metrics.length ? "in validation" : "recent mean");
}

function aboutLoss(run) {
  const { status, settings } = run;
  const loss = recentLoss(status);
  if (loss == null) return status.step > 0 && status.phase !== "resuming" && "not finite";
  const isCrossEntropy = !("task.name" in settings) && !isDpo(run);
  const perplexity = isCrossEntropy && `perplexity ${figure(Math.exp(Math.min(loss, 700)), 3)}`;
  return [status.mean_loss != null && "recent mean", perplexity].filter(Boolean).join(", ");
}

function throughputTile(run) {
  const { unit, perStep, perSecond } = throughputOf(run);
  const seconds = perStep && perSecond && perStep / perSecond;
  const note = seconds && `${seconds < 1 ? `${figure(1000 * seconds, 2)} ms` : duration(seconds)} a step`;
  return tile("Throughput", count(perSecond), note, `${unit}/s`);
}

function tiles(run, now) {
  const { status, words } = run;
  const validated = latestValidation(run);
  const aboutValidation = [validated?.step != null && `at step ${whole(validated.step)}`, nextEvaluation(status)];
  return [
    tile(
      "Step",
      whole(status.step),
      words.unsaved_steps ?? progressBar(status),
      status.total_steps ? `of ${(status.total_steps < 1e5 ? whole : count)(status.total_steps)}` : "",
    ),
    tile("Loss", lossText(recentLoss(status)), aboutLoss(run)),
    tile("Validation loss", validationText(validated), aboutValidation.filter(Boolean).join("; ")),
    throughputTile(run),
    mfuOrMetricTile(run),
    tile("Goodput", percent(status.goodput), aboutGoodput(status)),
    timeTile(run, now),
    costTile(status),
  ];
}

/** The notices at the top of the page, each as a colour's name and a text. */
function notices({ runs, focus, lost }) {
  const found = lost ? [["bad", lost]] : [];
  for (const run of runs) {
    const { state, reason } = run.status;
    const named = (text) => (runs.length > 1 ? `${run.name}: ${text}` : text);
    for (const problem of [run.problem, run.unreadable].filter(Boolean)) found.push(["fault", named(problem)]);
    if (reason && (state === "failed" || state === "stalled" || run === focus)) {
      found.push([
        STATE_TONES.get(state) ?? "note",
        named(`${state === "failed" ? "The run gave up" : capitalised(state)}: ${reason}`),
      ]);
    }
    const { unsaved_steps, how_weights_differ } = run.words;
    if (unsaved_steps && run === focus) {
      found.push(["fault", named(`${plural(run.status.step, "step")} had been computed, but ${unsaved_steps}.`)]);
    }
    if (how_weights_differ && run === focus) found.push(["guard", named(how_weights_differ)]);
    const damaged = ["steps", ...JOURNALS].reduce((sum, part) => sum + (run[part]?.damaged ?? 0), 0);
    if (damaged && run === focus)
      found.push(["note", named(`Passed over ${plural(damaged, "damaged line")} in the run's files.`)]);
  }
  return found;
}

function drawHeadline(scene) {
  const { focus, now, lost } = scene;
  const { status } = focus;
  const progress =
    focus.words.activity === "running" && status.total_steps
      ? `${Math.floor((100 * status.step) / status.total_steps)}%`
      : focus.words.activity;
  document.title = `${progress} · ${focus.name} · nightrun`;
  fillIfChanged(byId("name"), focus.name, () => focus.name);
  patch(byId("state"), [statePill(lost ? { status: {} } : focus)]);
  fillIfChanged(byId("facts"), facts(focus), () => facts(focus));
  const connection = lost ? [dot("bad"), "Not connected"] : [dot("good"), `Live, ${clock(now, { seconds: true })}`];
  fill(byId("connection"), source.isLive ? connection : `Saved ${clock(now, { date: true })}`);
  patch(byId("tiles"), tiles(focus, now));
  fill(byId("evals-due"), nextEvaluation(status));
  const found = notices(scene);
  fillIfChanged(byId("notices"), found, () => found.map(([tone, text]) => el(`p.notice.${tone}`, text)));
}
