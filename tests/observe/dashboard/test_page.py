"""The page in headless Chromium. `charts` and `panels` are the page's own, and hold what was drawn."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers.harness import COMMAND, PATIENCE, nightrun, wait_until

from nightrun.store.run import RunDir

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><!--<script>$saved"  # with no slash, so that it can name a folder
BREAKOUT = f"</script><b id=injected>{MARKUP}"


def until(page, condition):
    page.wait_for_function(f"() => Boolean({condition})")


def drawn(page, chart, field="label"):
    return page.evaluate(f"() => {chart}.spec.lines.map((line) => line.{field})")


def drag(page, selector, start, end):
    box = page.locator(f"{selector} .u-over").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 50)
    page.mouse.up()


def test_a_night_with_a_rollback_is_drawn_and_zooms_to_single_steps(written_run, serve, page):
    run = written_run().steps(1, 3000).steps(3001, 3040, loss=9).steps(3041, 3041, loss=None).evaluate(3020, acc=0.1)
    run.roll_back(to=3000, seen_at=3041).steps(3001, 5000).log(1000, "crash", node="a", seconds_lost=2.5, steps_lost=0)
    run.evaluate(2000).evaluate(5000, acc=0.7)
    run.status(
        step=5000,
        total_steps=5000,
        mfu=0.4,
        cost_usd=12.5,
        seconds_lost=43.5,
        steps_lost=41,
        steps_redone=41,
        steps_abandoned=41,
    )
    run.append("validation", *({"step": step, "loss": 2, "sources": {"b": 1, "a": 3}} for step in (2000, 5000)))
    run.append("answers", *({"step": step, "prompt": "Why", "answer": f"<{step}>"} for step in range(500, 5001, 500)))
    served = serve(run)
    page.goto(served.url)
    expect(page.locator("#verdict")).to_have_text("2 incidents · 43.5s lost · 41 steps redone (abandoned)")
    expect(page.locator("#tiles")).to_contain_text(re.compile(r"MFU40\.0%.*Cost\$12\.50"))
    expect(page.locator("#validation-key span.clipped")).to_have_text(["overall", "b", "a"])
    expect(page.locator("#evals h3")).to_have_text(["Suite average", "piqa"])
    assert drawn(page, "charts.loss") == ["abandoned", "kept", "validation"]
    marked = "() => ['marks', 'arrows', 'gaps'].map((kind) => charts.loss.spec[kind].length)"
    assert page.evaluate(marked) == [2, 1, 1]
    assert drawn(page, "panels.get('piqa').chart", "high") == [pytest.approx([0.62, 0.72])]
    assert page.evaluate("() => panels.get('piqa').chart.spec.level.value") == 0.5
    page.select_option("#score", "bits_per_byte")
    assert drawn(page, "panels.get('piqa').chart", "y") == [[1.5, 1.5]]
    categories = {name: {"f1": f1} for name, f1 in (("long", 20), ("short", 40))}
    run.evaluate(5000, tasks={"squad": {"main_metric": "f1", "f1": 30, "f1_stderr": None, "categories": categories}})
    expect(page.locator("#score option")).to_have_text(["Main score", "Accuracy", re.compile("Bits"), "f1"])
    assert drawn(page, "panels.get('squad').chart", "y") == [[30], [20], [40]]

    expect(page.locator(".answer pre")).to_have_text(["<500>", "<2000>", "<3500>", "<5000>"])
    page.locator("#answers-until").fill("1")
    expect(page.locator(".answer pre")).to_have_text(["<500>", "<1000>"])

    assert drawn(page, "charts.loss", "span")[1] == 8
    page.locator("#loss").scroll_into_view_if_needed()
    drag(page, "#loss", 0.55, 0.65)
    until(page, "charts.loss.spec.lines[1].span === 1 && charts.lr.plot.scales.x.min > 2700")
    page.click("#unzoom")
    until(page, "charts.loss.spec.lines[1].span === 8")
    assert all(url.startswith(served.url) for url in page.requested)


@pytest.mark.parametrize("saved", [False, True], ids=["live", "saved"])
def test_markup_shows_as_text(written_run, serve, page, tmp_path, saved):
    run = written_run(MARKUP, model={"preset": BREAKOUT}).steps(1, 10).evaluate(10, BREAKOUT)
    run.log(5, BREAKOUT, node=BREAKOUT, cause=BREAKOUT, action=BREAKOUT, evidence=[BREAKOUT])
    run.append("validation", {"step": 10, "loss": 2, "sources": {BREAKOUT: 2, "__proto__": 1}})
    run.append("answers", {"step": 10, "prompt": BREAKOUT, "answer": BREAKOUT})
    run.status(
        state="failed",
        reason=BREAKOUT,
        step=10,
        checkpoint_step=10,
        differences=[BREAKOUT],
        nodes=[{"name": BREAKOUT, "cordon": BREAKOUT}],
    )
    other, file = written_run("other"), tmp_path / "night.html"
    if saved:
        assert nightrun("dashboard", run.dir.path, other.dir.path, "--save", file).returncode == 0
    page.goto(file.as_uri() if saved else serve(run, other).url)
    for part in ("name", "facts", "notices", "compare", "logbook", "nodes", "evals", "answers", "settings"):
        expect(page.locator(f"#{part}")).to_contain_text(MARKUP)
    page.get_by_label("Draw other").uncheck()
    expect(page.locator("#validation-key")).to_contain_text(BREAKOUT)
    page.locator("#loss .u-over").hover()
    expect(page.locator("#tooltip")).to_contain_text(BREAKOUT)
    assert page.locator("img, #injected").count() == 0
    if saved:
        assert page.requested == [file.as_uri()]


def test_runs_are_compared_on_a_narrow_dark_screen(written_run, serve, page):
    small = written_run("small", seed=1).steps(1, 50).status(step=50, worker_hours=2.5)
    large = written_run("large", seed=1, train={"batch_size": 16}).steps(1, 40).log(9, "hang").status(step=40)
    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(serve(small, large).url)
    expect(page.locator("#loss-key span.clipped")).to_have_text(["small", "large"])
    expect(page.locator("#compare .differs")).to_have_text(["train.batch_size: 8", "train.batch_size: 16"])
    expect(page.locator("#tiles")).to_contain_text(re.compile(r"Worker-hours2\.5no price is set"))
    expect(page.get_by_title(re.compile(r"cluster\.gpu_hour_price"))).to_be_visible()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.click("#tokens")
    assert drawn(page, "charts.loss", "x.at(-1)") == [50 * 8 * 16, 40 * 16 * 16]
    page.get_by_role("button", name="large").click()
    expect(page.locator("#logbook")).to_contain_text("Hang")
    large.evaluate(30).status(step=41, mean_loss=1.25, loss=9, val_step=40, seconds_lost=0.0)
    row = page.locator("#compare tbody tr").last
    expect(row).to_contain_text(re.compile(r"41 of 100.*1\.250not finite at 40" + r"20\.0% ± 4\.0% at 30"))
    expect(page.get_by_role("button", name="large")).to_be_focused()
    page.click("summary:has-text('Settings')")
    assert page.evaluate("() => document.documentElement.scrollWidth") == 375
    assert page.locator("#settings td").first.bounding_box()["height"] < 50, "a key breaks only after a dot"


def test_a_users_own_task_shows_samples_and_a_chart_for_each_metric(written_run, serve, page):
    runs = [written_run(name, task={"name": "a.py:A", "args": {"api_key": "hunter2"}}, data=None) for name in "ab"]
    for run, accuracy in zip(runs, (0.5, 0.75), strict=True):
        speeds = {"tokens_per_s": None, "mfu": None, "samples_per_s": 40.0}
        run.steps(1, 5, loss=90, **speeds).steps(6, 10, loss=1e-3, **speeds)
        run.steps(11, 20, loss=-2e-6, metrics={BREAKOUT: accuracy}, **speeds)
        run.append("validation", {"step": 20, "loss": -3e7, "metrics": {BREAKOUT: accuracy, "__proto__": 1}})
        run.status(step=20, loss=-2e-6, val_step=20, val_loss=-3e7, val_metrics={BREAKOUT: accuracy}, **speeds)
    page.goto(serve(*runs).url)
    expect(page.locator("#metrics h3")).to_have_text([BREAKOUT, "__proto__"])
    expect(page.locator("#tiles")).to_contain_text(re.compile(r"Loss-2e-6.*-3e7.*40 samples/s200 ms a step.*0\.500"))
    expect(page.locator("#compare tbody tr").last).to_contain_text("0.75040")
    until(page, "[...metricPanels.values()][0].chart.spec.lines.length === 4")
    assert drawn(page, "charts.throughput", "y.at(-1)") == [40, 40]
    assert page.evaluate("() => charts.loss.spec.log") is False, "a log axis would hide the negative losses"
    page.get_by_role("button", name="By samples").click()
    assert drawn(page, "charts.loss", "x.at(-1)") == [160, 160]
    assert not re.search("MFU|perplexity|tokens|Answers", page.inner_text("body"))
    assert "hunter2" not in page.content() and page.locator("img, #injected").count() == 0


def test_a_dpo_run_shows_its_accuracy_and_no_perplexity_and_counts_both_sequences(written_run, serve, page):
    run = written_run(dpo={"beta": 0.1}, data={"seq_len": 100}, train={"batch_size": 2})
    run.steps(1, 5, loss=0.5, metrics={"reward_accuracy": 0.75, "reward_margin": 0.4})
    run.status(step=5, loss=0.5, val_step=5, val_loss=0.6, val_metrics={"reward_accuracy": 0.625})
    page.goto(serve(run).url)
    expect(page.locator("#metrics h3")).to_have_text(["reward_accuracy", "reward_margin"])
    expect(page.locator("#tiles")).to_contain_text("reward_accuracy0.625")
    page.get_by_role("button", name="By tokens").click()
    assert drawn(page, "charts.loss", "x.at(-1)")[0] == 5 * 2 * 200 and "perplexity" not in page.inner_text("body")


CONTRASTS = """() => {
  const ctx = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (...layers) => {
    for (const layer of layers) Object.assign(ctx, { fillStyle: layer }).fillRect(0, 0, 1, 1);
    const linear = (byte) => (byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...ctx.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  return SEVERITY.flatMap((tone) => {
    const style = getComputedStyle(document.body.appendChild(el(`span.pill.${tone}`)));
    const ratioOn = (under) => luminance(style.color) / luminance(colour(under), style.backgroundColor);
    return ["page", "card"].map(ratioOn).map((ratio) => Math.max(ratio, 1 / ratio));
  });
}"""


def test_a_run_that_failed_before_its_first_save_says_so_legibly_in_both_themes(written_run, serve, page):
    run = written_run().steps(1, 59).log(60, "crash").log(59, "gave_up").status(state="failed", step=59, reason="bug")
    page.goto(serve(run).url)
    expect(page.locator("#notices")).to_contain_text("59 steps had been computed, but nothing is saved.")
    expect(page.locator("#verdict")).to_contain_text("1 incident ·")
    expect(page.locator("#loss-key")).to_have_text("lost, to be redone")
    for _ in range(2):
        assert min(page.evaluate(CONTRASTS)) >= 4.5
        page.click("#theme")


def test_a_lost_gpu_is_one_incident_of_its_node(written_run, serve, page):
    run = written_run().steps(1, 20)
    for kind in ("crash", "cordon", "redo"):
        run.log(9, kind, node="a")
    page.goto(serve(run.status(step=20, nodes=[{"name": "a", "cordon": "Xid 79"}])).url)
    expect(page.locator("#nodes tbody td").nth(3)).to_have_text("1")


def test_the_page_follows_a_run_from_before_its_first_step_until_it_and_the_server_are_gone(written_run, serve, page):
    run = written_run()
    page.clock.install()
    page.goto(serve(run).url)
    expect(page.locator("#loss")).to_have_text("No step has finished yet.")
    expect(page.locator("#evals")).to_contain_text("eval.tasks")

    def polls_until(selector, text):
        wait_until(lambda: page.clock.fast_forward(1000) or text in page.locator(selector).text_content(), text)

    run.steps(1, 1, loss=None, grad_norm=0).append("metrics", "{torn\n")
    polls_until("#notices", "1 damaged line")
    expect(page.locator("#loss")).to_have_text("No loss has been finite.")
    run.steps(2, 2)
    wait_until(lambda: page.clock.fast_forward(1000) or page.locator("#loss canvas").count(), "the curve")
    shutil.rmtree(run.dir.path)
    polls_until("#notices", "folder is gone")
    page.context.set_offline(True)
    polls_until("#notices", "does not answer")
    assert drawn(page, "charts.loss", "y") == [[None, 2.5]]
    page.context.set_offline(False)
    polls_until("#connection", "Live")


def test_a_long_run_shows_a_sample_until_every_step_is_read(written_run, serve, page, monkeypatch):
    monkeypatch.setattr("nightrun.observe.dashboard.steps.SAMPLE_FROM_BYTES", 1000)
    served, held = serve(written_run().steps(1, 100).steps(101, 101, loss=3e38)), []
    served.server.views[0].take_sketch()
    page.route("**/steps", lambda route: held.append(route))
    page.goto(served.url)
    expect(page.locator("#sketch")).to_be_visible()
    expect(page.locator("#loss canvas")).to_be_visible()
    held[0].continue_()
    expect(page.locator("#sketch")).to_be_hidden()
    expect(page.locator("#log")).to_have_attribute("aria-pressed", "true")
    assert page.evaluate("() => charts.loss.plot.axes[1]._values").count("1e30") == 1


@contextmanager
def running(*arguments):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()  # its workers end with it


@pytest.mark.slow
def test_the_page_is_live_during_a_drill(new_run, page, tmp_path):
    """A probe holds the drill at its start, and the faults come once the page is open."""
    gate = tmp_path / "gate"
    probes = [{"command": f"until [ -e {gate} ]; do sleep 0.05; done", "timeout": f"{PATIENCE} seconds"}]
    faults = [{"kind": "kill", "step": 15, "rank": 1}, {"kind": "gpu_lost", "step": 30, "rank": 1}]
    run = new_run(cluster={"workers": 2, "probes": probes}, faults=faults, eval={"every": "20 steps"})
    disturbed = Path(f"{run.dir.path}-drill", "disturbed")
    with running("drill", run.config) as drill:
        wait_until(lambda: RunDir.holds_run(disturbed) or drill.poll() is not None, "the drill's run")
        with running("dashboard", disturbed, "--port", 0) as dashboard:
            page.goto(re.search(r"http\S+", dashboard.stdout.readline())[0])
            expect(page.locator("#state")).to_have_text("Starting")
            expect(page.locator("#loss")).to_have_text("No step has finished yet.")
            gate.touch()
            expect(page.locator("#nodes")).to_contain_text("Cordoned")
            expect(page.locator("#state")).to_have_text("Finished")
            expect(page.locator("#logbook")).to_contain_text("Xid 79")
            expect(page.locator("#verdict")).to_contain_text("2 incidents")
            until(page, "charts.loss.spec.lines.find(({ label }) => label === 'kept').x.length === 60")
            until(page, "charts.validation.spec.lines[0].x.length === 3")
        assert drill.wait(PATIENCE) == 0
