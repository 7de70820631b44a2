"""Prometheus: `/metrics`, read from the run directory at each scrape."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nightrun.observe.monitor.exporter import ExporterContext
from nightrun.observe.monitor.messages import Ending
from nightrun.observe.scores import is_share, metric_names
from nightrun.store.run import RunDir, Status
from nightrun.store.run.journal import Line, is_number, lines_after, metrics_of
from nightrun.store.run.status import last_written_status, with_stall
from nightrun.text import printable

_STATES = ("running", "stalled", "finished", "stopped", "failed")
_TAIL_BYTES = 1 << 16
_RESULTS_KEPT = 100  # a rollback voids the newest

Samples = Iterable[tuple[tuple[str, ...], Any]]  # the values of the labels, and a number or None


class RunCollector(Collector):
    """Reads a run's present figures for each scrape."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._offsets: Counter[str] = Counter()
        self._incidents: Counter[str] = Counter()
        self._results = {name: deque[Line](maxlen=_RESULTS_KEPT) for name in ("validation", "evals")}

    def collect(self) -> list[Metric]:
        with self._lock:
            self._incidents.update(str(line.get("kind")) for line in self._news("logbook"))
            record, status = self._run.read_record(), last_written_status(self._run)
            status = with_stall(self._run, status) if status.state == "running" else status
            latest = {}
            for name, lines in self._results.items():
                lines.extend(self._news(name))
                held = (
                    line
                    for line in reversed(lines)
                    if record.history.is_line_on_branch(line["step"], line.get("lineage"))
                )
                held = (line for line in held if line["step"] <= status.step)  # a later one's step was lost
                latest[name] = max(held, key=lambda line: line["step"], default={})
            return [
                self._family("run_info", "The run's id, which trackers use too.", [((record.id,), 1)], "id"),
                *self._progress(status, self._last_step()),
                *self._cluster(status),
                *self._quality(latest["validation"], latest["evals"]),
            ]

    def _news(self, name: str) -> Iterator[Line]:
        for line, end in lines_after(getattr(self._run, name), self._offsets[name]):
            self._offsets[name] = end
            yield line

    def _last_step(self) -> Line:
        with suppress(OSError, IndexError):
            return list(lines_after(self._run.metrics, max(0, self._run.metrics.stat().st_size - _TAIL_BYTES)))[-1][0]
        return {}

    def _family(self, name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"nightrun_{name}", meaning, labels=["run", *labels])
        for values, number in samples:
            if is_number(number):
                family.add_metric([printable(value) for value in (self._run.path.name, *values)], number)
        return family

    def _plain(self, *rows: tuple[str, Any, str]) -> Iterator[Metric]:
        return (self._family(name, meaning, [((), number)]) for name, number, meaning in rows)

    def _progress(self, status: Status, step: Line) -> Iterator[Metric]:
        states = [((state,), state == status.state) for state in _STATES]
        yield self._family("state", "1 for the state that the run is in.", states, "state")
        means = [((name,), value) for name, value in status.metrics.items()]
        yield self._family("metric", "The recent mean of each of the task's own metrics.", means, "name")
        yield from self._plain(
            ("step", status.step, "The last finished step. A rollback lowers it."),
            ("planned_steps", status.total_steps, "The step at which the run ends."),
            ("checkpoint_step", status.checkpoint_step, "The step of the newest checkpoint."),
            ("last_step_timestamp_seconds", step.get("time"), "When the last step finished."),
            ("step_duration_seconds", step.get("seconds"), "How long the last step took."),
            ("remaining_seconds", status.seconds_left, "The estimated time to the end."),
            ("loss", status.loss, "The training loss of the last step."),
            ("mean_loss", status.mean_loss, "The mean training loss of recent steps."),
            ("grad_norm", step.get("grad_norm"), "The gradient's norm before clipping."),
            ("learning_rate", step.get("lr"), "The learning rate of the last step."),
            ("tokens_per_second", status.tokens_per_s, "The median speed of recent steps."),
            ("samples_per_second", status.samples_per_s, "The median speed of recent steps, in samples."),
            ("mfu_ratio", status.mfu, "Model FLOPs utilisation."),
            ("goodput_ratio", status.goodput, "The share of wall time that was not lost to incidents."),
            ("lost_seconds_total", status.seconds_lost, "The time that incidents have cost."),
            ("overhead_seconds", status.seconds_overhead, "Time between kept steps: evaluation and saves."),
            ("distinct_incidents", status.distinct_incidents, "Incidents, with each outage counted once."),
            ("weights_differ", bool(status.differences), "1 if the weights are not an undisturbed run's."),
            ("steps_redone_total", status.steps_redone, "Finished steps that were computed again."),
            ("worker_seconds_total", status.worker_hours * 3600, "Time of workers and spares."),
            ("cost_dollars_total", status.cost_usd, "What the run has cost."),
            ("remaining_cost_dollars", status.cost_left_usd, "The estimated cost to the end."),
        )

    def _cluster(self, status: Status) -> Iterator[Metric]:
        kinds = [((kind,), number) for kind, number in sorted(self._incidents.items())]
        yield self._family("incidents_total", "Lines of the logbook, by kind.", kinds, "kind")
        yield from self._plain(
            ("logbook_lines_total", self._incidents.total(), "Lines of the logbook, from 0 on."),
            ("workers", len(status.workers), "Workers that train."),
            ("spares", len(status.spares), "Workers that stand by."),
        )
        for name, meaning, read in (
            ("node_up", "1 if the node's agent is connected.", lambda node: node["agent"] == "up"),
            ("node_cordoned", "1 if the node is cordoned.", lambda node: bool(node["cordon"])),
            ("node_failures", "Recent failures that count against the node.", lambda node: node["failures"]),
        ):
            yield self._family(name, meaning, [((node["name"],), read(node)) for node in status.nodes], "node")

    def _quality(self, validation: Line, evaluation: Line) -> Iterator[Metric]:
        yield from self._plain(
            ("validation_step", validation.get("step"), "The step of the last validation."),
            ("validation_loss", validation.get("loss"), "The validation loss, weighted as the mix is."),
            ("eval_step", evaluation.get("step"), "The step of the last evaluation."),
            ("eval_average", evaluation.get("average"), "The suite's average, rescaled above chance."),
        )
        losses = [((name,), loss) for name, loss in (validation.get("sources") or {}).items()]
        yield self._family("source_validation_loss", "Each source's validation loss.", losses, "source")
        metrics = [((name,), value) for name, value in metrics_of(validation).items()]
        yield self._family("validation_metric", "The task's own metrics in the last validation.", metrics, "name")
        tasks = {name: scores or {} for name, scores in (evaluation.get("tasks") or {}).items()}
        every = [((name, score), scores[score]) for name, scores in tasks.items() for score in metric_names(scores)]
        accuracies = [(labels, value) for labels, value in every if is_share(labels[1])]
        yield self._family("eval_accuracy_ratio", "Each task's accuracy.", accuracies, "task", "score")
        bits = [((name,), scores.get("bits_per_byte")) for name, scores in tasks.items()]
        yield self._family("eval_bits_per_byte", "Each task's bits for a byte of the right answer.", bits, "task")
        others = [each for each in every if not is_share(each[0][1]) and each[0][1] != "bits_per_byte"]
        yield self._family("eval_score", "Each task's other metrics.", others, "task", "score")


class Endpoint:
    """The exporter that serves `/metrics` while the run trains. It has nothing to send by itself."""

    def __init__(self, context: ExporterContext) -> None:
        if not context.setup.trains or context.ending:
            return
        address, port = context.settings["address"], context.settings["port"]
        registry = CollectorRegistry()
        registry.register(RunCollector(context.run))
        try:
            server, _ = start_http_server(port, address, registry)
        except OSError as error:
            raise RuntimeError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
        context.report("notice", f"http://{f'[{address}]' if ':' in address else address}:{server.server_port}/metrics")

    def work(self) -> bool:
        return False

    def finish(self, ending: Ending) -> None:
        pass


start = Endpoint
