"""DPO's loss and gradients beside TRL's, its batches, and the configs that it refuses."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers.chat_files import jsonl, pairs, preferences, talk
from helpers.hf_models import save_hf_model

from nightrun.engine.state import TrainState
from nightrun.engine.task import RunContext
from nightrun.errors import InputError, RunFailed
from nightrun.lm.preferences.task import PreferenceTask
from nightrun.models.layers import likelihood
from nightrun.store.run.reference_table import ReferenceTable
from nightrun.store.run_config import first_history

# Like ChatML, it writes a line break after the token that ends a turn.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
RECORDS = [
    {"prompt": talk(each["prompt"]), "chosen": talk("", each["chosen"])[1:], "rejected": talk("", each["rejected"])[1:]}
    for each in preferences(9)
]


@pytest.fixture
def job_of(prepare, saved, tmp_path):
    def job_of(source=None, records=RECORDS, data=None, **changes):
        (file := tmp_path / "pairs.jsonl").write_text(jsonl(records))
        usual = {"seq_len": 64, "holdout": 0, "chat_template": TEMPLATE, "sources": {"story": str(file)}}
        return prepare(source or saved("mpt"), data=usual | (data or {}), **changes)

    return job_of


def scored(job):
    """Return a state at its start, and a feed whose reference that has scored."""
    task = PreferenceTask.for_run(RunContext(job.config, job.for_workers()))
    state, feed = TrainState(task, torch.device("cpu")), task.make_feed(first_history(job.config))
    state.initialize(0)
    for each in feed.reference_sets(job.config.total_steps):
        for batch in range(each.batches):
            with torch.no_grad():
                each.table.add(1, each.places(batch), task.score_as_reference(state.model, each.read(batch)).numpy())
    return state, feed


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *(("llama", False), ("llama", True), ("gpt2", False), ("mixtral", False)),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", False, marks=[pytest.mark.slow, pytest.mark.extended]),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_trl(job_of, tmp_path, monkeypatch, kind, lora):
    import datasets
    import peft
    import trl
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr(likelihood, "CPU_CHUNK_ROWS", 50)
    if "/" in kind:
        theirs = AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32)
        tokenizer, change = AutoTokenizer.from_pretrained(kind), 1e-3
        job = job_of(kind, dpo={"beta": 0.3}, data={"chat_template": None})
    else:
        own = {"output_router_logits": True, "router_aux_loss_coef": 0.1} if kind == "mixtral" else {}
        own |= {"pad_token_id": 256}  # as in SmolLM2, it is the token that ends a turn
        theirs = save_hf_model(folder := tmp_path / "model", kind, attention_dropout=0.0, **own)  # TRL keeps that
        tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE, pad_token="<|endoftext|>")
        job, change = job_of(folder, dpo={"beta": 0.3}, **({"model": {"lora": {"rank": 2}}} if lora else {})), 0.03
    state, feed = scored(job)
    settings = job.config.model.lora
    trainer = trl.DPOTrainer(
        theirs,
        ref_model=None if lora else copy.deepcopy(theirs),
        args=trl.DPOConfig(
            str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
        ),
        train_dataset=datasets.Dataset.from_list(RECORDS),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, lora_alpha=settings.alpha, target_modules=settings.targets) if lora else None,
    )
    trained = {
        name.removeprefix("base_model.model."): weight
        for name, weight in trainer.model.named_parameters()
        if weight.requires_grad
    }
    trained = [trained[name.removeprefix("network.")] for name in state.weights]
    for ours, weight in zip(state.weights.values(), trained, strict=True):
        weight.data.copy_(ours.data.add_(change * torch.randn_like(ours)))

    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(trainer.model.train(), batch)
    loss = state.task.loss(state.model, feed.read(0, job.corpus.packings["story"].training))
    assert loss.count == len(RECORDS) and abs(expected.item() - math.log(2)) > 0.01
    assert (loss.total / loss.count).item() == pytest.approx(expected.item(), abs=1e-5)
    found = torch.autograd.grad(loss.total / loss.count, list(state.weights.values()))
    wanted = torch.autograd.grad(expected, trained)
    errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(found, wanted, strict=True)]
    print(f"losses differ by {loss.total / loss.count - expected:.1e}, and gradients by {max(errors):.1e} of a norm")
    assert max(errors) < 1e-4
    for ours, name in {"reward_margin": "margins", "reward_accuracy": "accuracies", "reward_chosen": "chosen"}.items():
        logged = trainer._metrics["train"][f"rewards/{name}"][-1]
        assert (loss.metrics[ours] / loss.count).item() == pytest.approx(logged, abs=1e-4)


def test_packing_changes_no_pairs_loss(job_of, saved, tmp_path):
    def loss_of(name, **data):
        job = job_of(saved("llama"), data=data, run_dir=str(tmp_path / name), dpo={"sft_weight": 0.5})
        state, feed = scored(job)
        batch = feed.read(0, job.corpus.packings["story"].training)
        return state.task.loss(state.model, batch), len(batch.inputs)

    (packed, few), (alone, many) = loss_of("packed"), loss_of("alone", pack=False)
    assert few < many == 2 * alone.count == 2 * packed.count
    assert packed.total.item() == pytest.approx(alone.total.item(), rel=1e-6)
    assert packed.total.item() == pytest.approx(9 * math.log(2) + 0.5 * packed.metrics["chosen_loss"].item(), rel=1e-6)


def test_a_mixture_of_experts_keeps_its_balancing_loss_out_of_the_recorded_one(job_of, tmp_path):
    save_hf_model(tmp_path / "model", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    state, feed = scored(job_of(tmp_path / "model"))
    loss = state.task.loss(state.model, feed.read(0, 2))
    assert loss.reported.item() == pytest.approx(loss.count * math.log(2), abs=1e-4)
    assert (loss.total - loss.reported).item() > 0.4 * loss.count


def test_a_short_run_scores_only_what_it_reads_and_nothing_is_read_unscored(job_of):
    train = {"duration": "3 steps", "batch_size": 4, "microbatch_size": 2}
    _, feed = scored(job_of(records=preferences(200), train=train))
    assert [each.batches for each in feed.reference_sets(3)] == [6]
    assert feed.read(0, 12).reference.isfinite().all()
    with pytest.raises(RunFailed, match="scores of `story` are missing"):
        feed.read(12, 1)


def test_a_validation_set_that_becomes_a_source_does_not_keep_its_scores(job_of, tmp_path):
    (more := tmp_path / "more.jsonl").write_text(jsonl(preferences(40)))

    def held_out_table(name, **data):
        job = job_of(data={"holdout": 0.3, **data}, run_dir=str(tmp_path / name), train={"batch_size": 1})
        feed = PreferenceTask.for_run(RunContext(job.config, job.for_workers())).make_feed(first_history(job.config))
        return [each for each in feed.reference_sets(1) if each.name == "more"][-1].table._path.name

    both = {"story": str(tmp_path / "pairs.jsonl"), "more": str(more)}
    assert held_out_table("set", validation={"more": str(more)}) != held_out_table("source", sources=both)


def test_a_stored_table_counts_only_whole_and_under_its_own_fingerprint(tmp_path):
    table = ReferenceTable(path := tmp_path / "reference" / "table", 4)
    table.clear(7)
    table.add(1, np.array([2, 3]), np.array([-1.5, -2.5]))
    table.save()

    def loaded(fingerprint):
        (fresh := ReferenceTable(path, 4)).clear(fingerprint)
        fresh.load(fingerprint)
        return fresh.batches, fresh.scores[2:].tolist() == [-1.5, -2.5], fresh.holds(fingerprint)

    assert (loaded(7), loaded(8)) == ((1, True, True), (0, False, True))
    for damaged in (path.read_bytes()[:-1] + b"\1", path.read_bytes()[:-3], b""):
        path.write_bytes(damaged)
        assert loaded(7) == (0, False, True)
    table.scores[2] = -1.0
    assert not table.holds(7)


def test_the_defaults_suit_dpo(job_of, prepare, saved):
    job, tuning = job_of(records=preferences(3000), data={"seq_len": None}), prepare(saved("mpt"), run_dir="tuning")
    config, samples = job.config, job.corpus.packings["story"].training
    assert (config.dpo.beta, config.model.dropout, tuning.config.model.dropout) == (0.1, 0, 0.1)
    assert config.optimizer.lr == pytest.approx(tuning.config.optimizer.lr / 20, rel=0.05)
    assert config.tokens_per_step == 2 * config.data.seq_len * config.train.batch_size
    assert config.total_steps == max(24, math.ceil(samples / config.train.batch_size))
    assert "dpo" not in tuning.config.model_dump()


def test_what_does_not_go_with_dpo_is_refused_by_name(job_of, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(jsonl(pairs(20, longest=3)))
    mixed = {"story": str(tmp_path / "pairs.jsonl"), "chats": str(chats)}
    for changes, message in [
        ({"data": {"sources": mixed}}, "`data.sources.story` is preference pairs and `data.sources.chats` is not"),
        ({"data": {"validation": str(chats)}}, "and `data.validation.validation` is not"),
        ({"records": pairs(20, longest=3), "dpo": {}}, "`dpo` is set, but `data.sources.story` has no 'chosen'"),
        ({"optimizer": {"z_loss": 1e-4}}, "DPO does not take `optimizer.z_loss`"),
        ({"task": "mine.py:Mine"}, "DPO does not take `task`"),
        ({"data": {"seq_len": 16}}, "of its 9 pairs are longer than data.seq_len"),
    ]:
        with pytest.raises(InputError, match=message):
            job_of(**changes)
    job_of()
    with pytest.raises(InputError, match=r"`dpo` was beta=0.1 .* and is now beta=0.2"):
        job_of(dpo={"beta": 0.2})
