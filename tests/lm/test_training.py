"""The model that a worker builds from a pinned one, against the library's own."""

import pytest
import torch
from helpers.hf_models import save_hf_model
from helpers.tuned_states import IDS, TARGETS, gradients, logits_of, moved_and_saved, started
from torch.nn import functional

from nightrun import load
from nightrun.export import export_huggingface
from nightrun.models.loading.sources import read_source
from nightrun.store.checkpoints.tensors import read_checkpoint


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "mixtral", "mamba", "mpt"])
def test_the_loss_and_its_gradients_are_those_of_the_model_itself(prepare, saved, kind):
    state, hf = started(prepare(saved(kind))), load(saved(kind)).module.requires_grad_()
    state.model.eval()
    logits = getattr(output := hf(IDS), "logits", output)
    expected = functional.cross_entropy(logits.flatten(0, 1), TARGETS.flatten(), reduction="sum")
    loss = state.model.loss(IDS, TARGETS)
    assert (loss.total.item(), loss.targets) == (pytest.approx(expected.item(), rel=1e-5), 22)
    theirs = torch.autograd.grad(expected, list(hf.parameters()))  # a tied weight is one of them
    torch.testing.assert_close(gradients(state), list(theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_packed_examples_lose_what_they_lose_alone(prepare, saved, kind):
    model, lengths = started(prepare(saved(kind))).model.eval(), [(3, 11, 2), (16,)]
    documents = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in lengths])
    alone = sum(
        model.loss(ids[None], targets[None]).total
        for row, parts in enumerate(lengths)
        for ids, targets in zip(IDS[row].split(parts), TARGETS[row].split(parts), strict=True)
    )
    assert model.loss(IDS, TARGETS, documents).total.item() == pytest.approx(alone.item(), rel=1e-6)
    assert model.loss(IDS, TARGETS).total.item() != pytest.approx(alone.item(), rel=1e-4)


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("llama", {"dropout": 0.2}), ("mpt", {})])
def test_dropout_follows_the_seed_and_recomputing_changes_no_bit(prepare, saved, kind, lora):
    plain = started(prepare(saved(kind), model={"lora": lora}))
    recomputing = started(prepare(saved(kind), model={"lora": lora}, train={"activation_checkpointing": True}))
    assert all(map(torch.equal, gradients(plain), gradients(recomputing)))
    assert not all(map(torch.equal, gradients(plain), gradients(plain, seed=1)))


def test_dropout_can_be_switched_off(prepare, saved):
    state = started(prepare(saved("gpt2"), model={"dropout": 0}))
    assert all(map(torch.equal, gradients(state), gradients(state, seed=1)))


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("mpt", None), ("llama", {}), ("mpt", {})])
def test_a_tuned_run_loads_and_can_be_tuned_again(prepare, saved, tmp_path, kind, lora):
    state = started(job := prepare(saved(kind), model={"lora": lora}))
    torch.testing.assert_close(logits_of(state), load(saved(kind))(IDS))
    moved_and_saved(job, state)
    assert not torch.allclose(logits_of(state), load(saved(kind))(IDS), atol=1e-2)
    torch.testing.assert_close(load(job.config.run_dir)(IDS), logits_of(state), rtol=0, atol=1e-4)
    again = started(prepare(job.config.run_dir, run_dir=str(tmp_path / "again")))
    torch.testing.assert_close(logits_of(again), logits_of(state), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "targets"), [("gpt2", None), ("llama", ["q_proj", "1.mlp.up_proj"]), ("qwen2_moe", None)]
)
def test_only_adapters_are_saved_and_peft_reads_them(prepare, saved, tmp_path, kind, targets):
    from peft import AutoPeftModelForCausalLM

    state = started(job := prepare(saved(kind), model={"lora": {"rank": 3, "alpha": 5, "targets": targets}}))
    assert all(".lora_" in name for name in read_checkpoint(moved_and_saved(job, state))[0])
    assert sum(each.numel() for each in state.weights.values()) == job.config.model.base.adapter_parameters
    read_source(job.config.run_dir).adapter.save(folder := tmp_path / "adapter")
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained(folder)(IDS).logits, logits_of(state))
    torch.testing.assert_close(load(folder)(IDS), logits_of(state), rtol=0, atol=1e-4)


def test_a_flipped_bit_in_a_frozen_weight_is_seen_and_read_again(prepare, saved):
    state = started(prepare(saved("llama"), model={"lora": {}}))
    before = logits_of(state)
    next(iter(state.frozen.values())).view(torch.int32)[IDS[0, 0], 0] ^= 1 << 22
    assert not state.is_intact()
    state.read_frozen()
    assert state.is_intact() and torch.equal(logits_of(state), before)


def test_a_larger_vocabulary_keeps_the_old_logits(prepare, saved):
    logits = logits_of(started(prepare(saved("llama"), model={"vocab_size": 264})))
    assert logits.shape[-1] == 264
    torch.testing.assert_close(logits[..., :257], load(saved("llama"))(IDS))


@pytest.mark.parametrize("name", ["h4_alibi_nobias_tied", "h6_clip6_qkln"])
def test_mosaicmls_checkpoint_starts_with_its_logits_at_any_length(prepare, reference_data, name):
    from safetensors.torch import load_file

    expected = load_file(reference_data / "mpt" / name / "expected.safetensors")
    model = started(prepare(reference_data / "mpt" / name, data={"tokenizer": "bytes", "seq_len": 4096})).model
    torch.testing.assert_close(model(expected["input_ids"])[..., :256], expected["logits"], rtol=0, atol=1e-4)
    long = torch.randint(256, (1, 4096))
    assert model.loss(long, long).total.isfinite()


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("llama", {"tie_word_embeddings": False}), ("phi", {})])
def test_two_new_tokens_start_as_the_mean_and_are_learned_apart(prepare, tmp_path, kind, changes):
    small = {"num_attention_heads": 3, "intermediate_size": 40, "attention_dropout": 0.0}
    source = save_hf_model(tmp_path / "model", kind, **small, **changes)
    if kind == "phi":  # Its head has a bias.
        torch.nn.init.normal_(source.lm_head.bias, mean=-3)
        source.save_pretrained(tmp_path / "model")
    model = started(prepare(tmp_path / "model", model={"vocab_size": 259})).model
    logits = model(IDS, None, logits=True)
    torch.testing.assert_close(logits[..., 257:], source(IDS).logits.mean(-1, keepdim=True).expand(-1, -1, 2))
    texts, optimizer = torch.tensor([[1, 257, 3], [2, 258, 4]]), torch.optim.Adam(model.parameters(), 0.01)
    inputs, targets = texts[:, :2].reshape(4, 1), texts[:, 1:].reshape(4, 1)  # Each token is read without context.
    for _ in range(40):
        optimizer.zero_grad()
        model.loss(inputs, targets).objective.backward()
        optimizer.step()
    assert torch.equal(model(inputs, None, logits=True).argmax(-1), targets)


@pytest.mark.parametrize("kind", ["gpt2", "mpt"])
def test_the_adapter_of_a_run_with_a_larger_vocabulary_holds_its_rows(prepare, saved, tmp_path, kind):
    state = started(job := prepare(saved(kind), model={"lora": {"rank": 2}, "vocab_size": 264}))
    moved_and_saved(job, state)
    out = export_huggingface(job.config.run_dir, tmp_path / "adapter", adapter=True).path
    torch.testing.assert_close(load(out)(IDS), logits_of(state), rtol=0, atol=1e-4)


def test_a_tuned_mpt_keeps_the_end_tokens_of_its_starting_model(prepare, saved, tmp_path):
    start = export_huggingface(saved("mpt"), tmp_path / "start", check=False).path
    (start / "generation_config.json").write_text('{"eos_token_id": [256, 7]}')
    state = started(job := prepare(start))
    moved_and_saved(job, state)
    assert state.model.predictor().stop_ids == [256, 7]  # as the run's own evaluations get it
    out = export_huggingface(job.config.run_dir, tmp_path / "out", check=False).path
    assert read_source(out).predictor.stop_ids == [256, 7]
