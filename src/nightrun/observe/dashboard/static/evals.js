// Evaluation curves: the suite's average and each task, with one standard error and the chance level.
"use strict";

const SCORES = new Map([
  ["", "Main score"],
  ["acc", "Accuracy"],
  ["acc_per_char", "Accuracy, per character"],
  ["acc_per_token", "Accuracy, per token"],
  ["acc_macro", "Accuracy, mean of categories"],
  ["bits_per_byte", "Bits per byte (lower is better)"],
]);
const SHARES = { format: percent, tick: percentTick };
const HARNESS = /^harness:/; // goes in a chart's note, as it would leave no room for the name

const panels = new Map(); // by task name, and null for the average

function drawPanel(panel, scene, note, style, value, error, more = []) {
  const lineOf = (run) => {
    const scored = run.evals.lines.filter((line) => value(line) != null);
    return { ...sparseLine(run, scored, scene.axis, value, error), label: run.name, tone: run.tone };
  };
  const { y, error: errors } = lineOf(scene.focus);
  fill(
    panel.latest,
    y.length > 0 && style.format(y.at(-1)),
    errors.at(-1) != null && el("span.muted", ` ± ${style.format(errors.at(-1))}`),
  );
  fill(panel.note, note).title = note;
  const lines = [...scene.shown.map(lineOf), ...more];
  panel.chart.draw({ ...style, lines, axis: scene.axis, whenEmpty: "No score." });
}

/** A thin line for each category of a task, unless runs are being compared. */
function categoryLines(name, task, { shown, axis }) {
  if (shown.length !== 1 || task.categories.length < 2) return [];
  const [run] = shown;
  return task.categories.map(([category], index) => {
    const value = (line) => named(named(line.tasks, name)?.categories ?? [], category);
    const scored = run.evals.lines.filter((line) => value(line) != null);
    const tone = seriesTone(run.index + 1 + index);
    return { ...sparseLine(run, scored, axis, value), label: category, tone, thin: true };
  });
}

function drawTask(name, scene, lines) {
  const task = named(lines.findLast((line) => named(line.tasks, name)).tasks, name);
  const metrics = lines.flatMap((line) => named(line.tasks, name)?.metrics ?? []);
  const score = named(metrics, scene.score) === undefined ? task.main_metric : scene.score;
  const level = task.chance > 0 ? { value: task.chance, label: "chance" } : null;
  const note = [
    HARNESS.test(name) && "harness",
    score !== (scene.score || "acc") && (score === "acc" ? "plain accuracy" : score),
    task.form?.replaceAll("_", " "),
    task.shots != null && `${task.shots}-shot`,
    task.rows < task.total_rows
      ? `${whole(task.rows)} of ${whole(task.total_rows)} rows`
      : task.rows && plural(task.rows, "row"),
  ]
    .filter(Boolean)
    .join(" · ");
  const pick = (field) => (line) => named(line.tasks, name)?.[field];
  const style = named(metrics, score) === false ? { format: lossText } : { ...SHARES, level };
  const categories = score === task.main_metric ? categoryLines(name, task, scene) : [];
  drawPanel(panels.get(name), scene, note, style, pick(score), pick(`${score}_stderr`), categories);
}

function drawEvals(scene) {
  const lines = [...scene.shown, scene.focus].flatMap((run) => run.evals.lines);
  const tasks = namesIn(lines.map((line) => line.tasks));
  const names = lines.some((line) => line.average != null) ? [null, ...tasks] : tasks;
  const isSet = "eval.tasks" in scene.focus.settings;
  const why = isSet
    ? "No evaluation has finished yet."
    : "List task files under eval.tasks to score the model while it trains.";
  byId("evals-card").hidden = !names.length && !isLanguageModel(scene.focus);
  fillWithPanels(byId("evals"), panels, names, why, (name) => name?.replace(HARNESS, "") ?? "Suite average");
  const scores = ["", ...namesIn(lines.flatMap((line) => line.tasks.map(([, task]) => task.metrics)))];
  const option = (value) => el("option", { value }, SCORES.get(value) ?? value);
  fillIfChanged(byId("score"), scores, () => scores.map(option));
  byId("score").value = scores.includes(scene.score) ? scene.score : "";
  byId("score").hidden = !tasks.length;
  fill(byId("evals-note"), names.length > 0 && "bands are one standard error");
  if (panels.has(null)) {
    const style = { ...SHARES, level: { value: 0, label: "chance" } };
    const note = "accuracy, from chance (0) to perfect (100%)";
    drawPanel(
      panels.get(null),
      scene,
      note,
      style,
      (line) => line.average,
      (line) => line.average_stderr,
    );
  }
  tasks.forEach((name) => drawTask(name, scene, lines));
}
