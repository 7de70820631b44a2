"""One `harness:` argument in the harness's process. The parent calls the methods of `Entry` by name."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lm_eval.api.instance import Instance
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from nightrun.errors import InputError
from nightrun.evals.harness.child import loading, marking
from nightrun.evals.harness.child.finding import find_name, find_path
from nightrun.evals.harness.child.refusals import check_configs, check_tasks

Json = dict[str, Any]


class Entry:
    """The tasks and groups that one name or path stands for. It follows the harness's `simple_evaluate`."""

    def __init__(self) -> None:
        self._loaded: Json = {}
        self._samples: dict[str, Sequence[int]] = {}

    def load(self, name: str, path: str | None, shots: int | None, seed: int | None) -> list[Json]:
        """Fetch the data. Return each task or group that gets a score of its own, with the tasks that it holds."""
        own = Path(path) if path else None
        self._names, self._index = find_path(own) if own else find_name(name)
        check_configs(self._index)
        self._seed = DEFAULT_OTHER_SEED if seed is None else seed
        random.seed(DEFAULT_RANDOM_SEED if seed is None else seed)
        np.random.seed(self._seed % 2**32)
        self._loaded, self._made = loading.load(self._names, self._index, own)
        self._generators = random.getstate(), np.random.get_state()
        tasks = self._loaded["tasks"]
        check_tasks(tasks)
        for task in tasks.values():
            usual = task.get_config("num_fewshot")
            task.set_config("num_fewshot", (usual or 0) if shots is None or usual == 0 else shots)
        about = {
            name: {"name": name, "shots": task.config.num_fewshot, "total_rows": len(task.eval_docs)}
            for name, task in tasks.items()
        }
        return [
            {"name": name, "tasks": [about[each] for each in held]}
            for name, held in marking.outermost(self._loaded).items()
        ]

    def files(self) -> list[str]:
        """Return the configs, and the data files that they name."""
        found = [str(entry.yaml_path) for entry in self._index.values() if entry.yaml_path]
        waiting = [(task.config.dataset_kwargs or {}).get("data_files") for task in self._loaded["tasks"].values()]
        while waiting:
            if isinstance(each := waiting.pop(), str):
                found.append(each)
            elif each:
                waiting += each.values() if isinstance(each, dict) else each
        return found

    def requests(self, rows: dict[str, list[int]], chat: Json | None) -> dict[str, list[Json]]:
        """Word each task's requests for these rows. `chat` has a chat template and its variables."""
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        # The harness looks each row up in these, which in a list of all rows would take quadratic time.
        self._samples = {name: range(len(each)) if _are_first(each) else each for name, each in rows.items()}
        found = {}
        for name, task in self._loaded["tasks"].items():
            task.set_fewshot_seed(self._seed)
            task.build_all_requests(
                **_selection(rows[name]),
                apply_chat_template=bool(chat),
                fewshot_as_multiturn=True,
                chat_template=_renderer(**chat) if chat else None,
            )
            found[name] = [
                {
                    "kind": each.request_type,
                    "row": rows[name][each.doc_id],
                    "arguments": _arguments(each),
                    "repeats": each.repeats,
                }
                for each in task.instances
            ]
        return found

    def save(self) -> str:
        """Return all that `restore` needs to mark the responses to the last requests, without the datasets."""
        tasks = self._loaded["tasks"]
        state = {
            "names": self._names,
            "index": loading.describe_index(self._index),
            "first_docs": [task.eval_docs[0] for task in self._made],
            "docs": {
                name: [doc for _, doc in task.doc_iterator(**_selection(self._samples[name]))]
                for name, task in tasks.items()
            },
            "requests": {
                name: [[each.request_type, each.idx, each.doc_id, each.repeats] for each in task.instances]
                for name, task in tasks.items()
            },
        }
        try:  # as YAML, which unlike JSON keeps dates and bytes
            saved: str = yaml.dump(state, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))
            Entry().restore(saved)
        except Exception as error:
            raise InputError(
                f"It cannot be marked apart from its dataset ({type(error).__name__}: {error}), as a run needs. "
                "Score the run's checkpoints with `nightrun eval` instead."
            ) from error
        return saved

    def restore(self, saved: str) -> None:
        state = yaml.load(saved, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._loaded = loading.load_again(state["names"], state["index"], state["first_docs"], state["docs"])
        check_tasks(self._loaded["tasks"])
        for name, task in self._loaded["tasks"].items():
            task._instances = [
                Instance(kind, task.eval_docs[row], ("",), place, (name, row, repeats))
                for kind, place, row, repeats in state["requests"][name]
            ]

    def mark(self, responses: dict[str, list[list[Any]]], resamples: int) -> Json:
        return marking.mark(self._loaded, responses, self._samples, resamples)


def _are_first(rows: Sequence[int]) -> bool:
    return rows[-1] == len(rows) - 1


def _selection(rows: Sequence[int]) -> Json:
    return {"limit": len(rows)} if _are_first(rows) else {"samples": set(rows)}


def _arguments(request: Instance) -> list[Any]:
    if request.request_type != "generate_until":
        return list(request.args)
    from lm_eval.models.utils import normalize_gen_kwargs

    context, settings = request.args
    return [context, dict(normalize_gen_kwargs(settings, DEFAULT_MAX_GEN_TOKS))]


def _renderer(template: str, variables: dict[str, str]) -> Callable[..., str]:
    """Return the `apply_chat_template` of the harness's `hf` model, which is transformers' own."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(messages: list[Json], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            texts, _ = render_jinja_template([messages], chat_template=template, **options, **variables)
        except TemplateError:
            messages = [message for message in messages if message["role"] != "system"]
            texts, _ = render_jinja_template([messages], chat_template=template, **options, **variables)
        return str(texts[0])

    return render
