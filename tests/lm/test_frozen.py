"""`model.lora.base`: frozen weights in bf16 and NF4, against plain models with the same rounded weights."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers.hf_models import save_hf_model
from helpers.tuned_states import IDS, TARGETS, gradients, logits_of, moved_and_saved, started
from safetensors.torch import load_file, save_file

from nightrun import load
from nightrun.config import model as model_config
from nightrun.errors import InputError, RunFailed
from nightrun.export import export_huggingface
from nightrun.models.loading import sources
from nightrun.models.loading.builder import PinnedBuilder
from nightrun.models.loading.pin import pin
from nightrun.models.loading.sources import read_source
from nightrun.models.lora import packing
from nightrun.models.lora.frozen import round_base

NATIVE = {"attention_dropout": 0.0}
WIDE = {**NATIVE, "hidden_size": 96, "intermediate_size": 256, "tie_word_embeddings": False}


@pytest.fixture
def source(saved, tmp_path):
    def source(kind):
        if kind not in ("ours", "falcon"):
            return saved(kind)
        odd = {"hidden_size": 27, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 35}
        keys = {"num_attention_heads": 3} if kind == "falcon" else {**odd, **NATIVE, "head_dim": 6}
        save_hf_model(tmp_path / kind, "qwen3" if kind == "ours" else kind, **keys)
        return tmp_path / kind

    return source


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (64, 64), (7, 129), (4100, 65), (3, 9, 11)])
def test_nf4_is_that_of_bitsandbytes_with_any_shape_and_any_threads(shape):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight, threads = torch.randn(shape, generator=torch.Generator().manual_seed(0)), torch.get_num_threads()
    weight[0] = 0  # blocks with no scale
    torch.set_num_threads(3)
    try:
        words = packing.pack(weight, "nf4")
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(words, packing.pack(weight, "nf4"))
    padded = torch.cat([weight.flatten(), torch.zeros(-weight.numel() % 64)]).view(-1, 64)
    theirs = dequantize_4bit(*quantize_4bit(padded, quant_type="nf4")).flatten()[: weight.numel()].view(shape)
    assert torch.equal(packing.unpack(words, "nf4", shape, torch.float32), theirs)
    assert torch.equal(packing.unpack(words, "nf4", shape, torch.bfloat16), theirs.bfloat16())
    assert torch.equal(packing.unpack(packing.pack(weight, "bf16"), "bf16", shape, torch.bfloat16), weight.bfloat16())


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        *((kind, "nf4") for kind in ("ours", "mpt", "gpt2", "gemma2", "mixtral", "mamba", "falcon")),
        *((kind, "bf16") for kind in ("ours", "gpt2")),
    ],
)
def test_training_and_every_reader_use_the_rounded_model(prepare, source, kind, base):
    lora = {"base": base, "rank": 2} | ({"targets": ["in_proj", "x_proj"]} if kind == "mamba" else {})
    state = started(job := prepare(source(kind), model={"lora": lora}))
    assert not torch.allclose(logits_of(state), load(source(kind))(IDS), rtol=0, atol=1e-4)
    moved_and_saved(job, state)
    plain = PinnedBuilder(job.start.folder, job.config.model, 16, form="fp32").with_weights(state.weights)
    round_base(plain.base_network(), base)
    loss, ours = plain.loss(IDS, TARGETS).objective, gradients(state)
    theirs = torch.autograd.grad(loss, [weight for weight in plain.parameters() if weight.requires_grad])
    torch.testing.assert_close(ours, list(theirs), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(load(job.config.run_dir)(IDS), logits_of(state), rtol=0, atol=1e-4)
    on_a_spare = state.factory.from_checkpoint(state.weights)
    assert torch.equal(on_a_spare.predictor().logits(IDS), logits_of(state))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_bf16_changes_no_bit_of_a_model_that_is_stored_in_it(prepare, tmp_path, precision):
    save_hf_model(folder := tmp_path / "model", "llama", **WIDE).bfloat16().save_pretrained(folder)
    found = []
    for base in ("fp32", "bf16"):
        state = started(prepare(folder, run_dir=str(tmp_path / base), model={"lora": {"base": base}}))
        for weight in state.weights.values():
            weight.data += 0.01
        with torch.autocast("cpu", enabled=precision == "bf16"):
            found.append(gradients(state))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "base", "most"), [("llama", "nf4", 0.6), ("llama", "bf16", 2.02), ("mixtral", "nf4", 0.6)]
)
def test_a_block_holds_its_bytes_and_a_pass_keeps_no_unpacked_weight(prepare, tmp_path, kind, base, most, precision):
    save_hf_model(tmp_path / "model", kind, **WIDE)
    state = started(prepare(tmp_path / "model", model={"lora": {"base": base}}))
    frozen = [weight for weight in state.model.blocks()[0].parameters() if not weight.requires_grad]
    whole = load(tmp_path / "model").module.model.layers[0]
    assert sum(each.untyped_storage().nbytes() for each in frozen) / sum(map(torch.numel, whole.parameters())) < most
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        torch.autocast("cpu", enabled=precision == "bf16"),
    ):
        state.model.loss(IDS[:1, :4], IDS[:1, :4])
    assert 0 < max(each.numel() for each in saved if each.is_floating_point()) < 96 * 96


@pytest.mark.parametrize(("kind", "base"), [("gpt2", "nf4"), ("ours", "nf4"), ("llama", "bf16")])
def test_exports_peft_and_later_runs_have_the_runs_logits(prepare, source, tmp_path, monkeypatch, kind, base):
    from peft import AutoPeftModelForCausalLM
    from transformers import BitsAndBytesConfig

    monkeypatch.chdir(tmp_path.parent)  # where the adapter's path to its model starts
    state = started(job := prepare(source(kind), model={"lora": {"base": base, "rank": 2}}))
    moved_and_saved(job, state)
    run, expected = job.config.run_dir, logits_of(state)
    for adapter in (False, True):
        exported = export_huggingface(run, tmp_path / f"adapter-{adapter}", adapter=adapter)
        torch.testing.assert_close(load(exported.path)(IDS), expected, rtol=0, atol=1e-4)
        assert any("NF4" in note for note in exported.notes) == (base == "nf4")
    again = started(prepare(run, run_dir=str(tmp_path / "again")))
    torch.testing.assert_close(logits_of(again), expected, rtol=0, atol=1e-4)

    unrounded = AutoPeftModelForCausalLM.from_pretrained(exported.path)(IDS).logits
    if base == "bf16":
        torch.testing.assert_close(unrounded, expected, rtol=0, atol=0.05)
        return
    for folder in (exported.path, tmp_path / "adapter-False"):
        with pytest.raises(InputError, match=r"was tuned on NF4 weights.*`model.lora.base: bf16`"):
            prepare(folder, run_dir=str(tmp_path / "rounded-twice"), model={"lora": {"base": "nf4"}})
    if kind == "gpt2":  # The other's odd widths are beyond bitsandbytes' own layer.
        assert 'bnb_4bit_quant_type="nf4"' in (exported.path / "README.md").read_text()
        rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        theirs = AutoPeftModelForCausalLM.from_pretrained(exported.path, quantization_config=rounding)
        error = (theirs.train().requires_grad_(False).apply(no_dropout)(IDS).logits - expected).abs().max()
        assert error < 0.1 * (unrounded - expected).abs().max()  # It leaves the embedding in fp32.


@pytest.mark.parametrize(("kind", "keys"), [("gpt2", {"vocab_size": 259}), ("mpt", {})])
def test_later_stages_on_nf4_train_the_same_adapters_further(prepare, source, tmp_path, kind, keys):
    origin, lora = shutil.copytree(source(kind), tmp_path / "origin"), {"base": "nf4"}
    state = started(job := prepare(origin, model={"lora": lora | {"rank": 2, "alpha": 3}, **keys}))
    moved_and_saved(job, state)
    for stage in ("second", "third"):
        earlier, expected = job.config.run_dir, logits_of(state)
        state = started(job := prepare(earlier, run_dir=str(tmp_path / stage), model={"lora": lora}), seed=1)
        assert torch.equal(logits_of(state), expected)
        moved_and_saved(job, state)
    with pytest.raises(InputError, match=r"`model.lora.rank` is 4, .* they have 2"):
        prepare(earlier, run_dir=str(tmp_path / "wider"), model={"lora": lora | {"rank": 4}})
    shutil.rmtree(earlier)
    assert prepare(earlier, run_dir=job.config.run_dir, model={"lora": lora}).config.model == job.config.model
    torch.testing.assert_close(load(job.config.run_dir)(IDS), logits_of(state), rtol=0, atol=1e-4)
    out = export_huggingface(job.config.run_dir, tmp_path / "adapter", adapter=True).path  # which peft checks
    assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == 3
    if kind != "mpt":  # which is a run, so that the pinned copy has stood for it
        assert Path(read_source(job.config.run_dir).adapter.base) == origin


@pytest.mark.parametrize(("kind", "base"), [("ours", "nf4"), ("mixtral", "nf4"), ("gpt2", "bf16")])
def test_a_run_that_is_large_for_the_memory_is_read_packed(prepare, source, tmp_path, monkeypatch, kind, base):
    state = started(job := prepare(source(kind), model={"lora": {"base": base, "rank": 2}}))
    moved_and_saved(job, state)
    merged = load(run := job.config.run_dir)
    monkeypatch.setattr(sources, "usable_resources", lambda: SimpleNamespace(memory=7 * job.parameters))
    packed = load(run)
    with torch.no_grad():
        assert torch.equal(packed(IDS), logits_of(state)) and not torch.equal(packed(IDS), merged(IDS))
    assert packed.generate("a", temperature=0, max_new_tokens=4) == merged.generate(
        "a", temperature=0, max_new_tokens=4
    )
    assert torch.equal(deepcopy(packed)(IDS), packed(IDS))  # as for each GPU of an evaluation
    assert read_source(run).adapter  # An export always merges.


def no_dropout(module):
    """Only in training mode does bitsandbytes multiply in the same way on every processor."""
    module.training = type(module).__name__ == "Linear4bit"


def test_an_adapter_on_an_unknown_form_is_refused(prepare, saved, tmp_path):
    moved_and_saved(job := prepare(saved("llama"), model={"lora": {"base": "bf16"}}), started(job))
    file = export_huggingface(job.config.run_dir, tmp_path / "out", adapter=True, check=False).path
    file /= "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()}, file, {"nightrun_base": "int2"})
    with pytest.raises(InputError, match="'int2', which is unknown"):
        load(file.parent)


@pytest.mark.parametrize("word", [0, -1], ids=["code", "scale"])
def test_a_flipped_bit_is_seen_and_the_weight_is_rounded_again(prepare, saved, word):
    state = started(prepare(saved("llama"), model={"lora": {"base": "nf4"}}))
    before = logits_of(state)
    next(each for name, each in state.frozen.items() if "v_proj" in name).data[word] ^= 1 << 22
    assert not state.is_intact() and not torch.equal(logits_of(state), before)
    state.read_frozen()
    assert state.is_intact() and torch.equal(logits_of(state), before)


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "float32"), ("gemma2", "bfloat16"), ("mixtral", "float16")])
def test_a_model_that_is_pinned_in_half_the_memory_is_the_same_copy(tmp_path, kind, dtype):
    save_hf_model(folder := tmp_path / "model", kind).to(getattr(torch, dtype)).save_pretrained(folder)
    for name in ("usual", "narrow"):
        (tmp_path / name).mkdir()
    assert pin(str(folder), tmp_path / "narrow", narrow=True) == pin(str(folder), tmp_path / "usual")


def test_a_larger_vocabulary_is_rounded_with_its_new_rows(prepare, saved, tmp_path):
    state = started(job := prepare(saved("gpt2"), model={"lora": {"base": "nf4"}, "vocab_size": 259}))
    moved_and_saved(job, state)
    out = export_huggingface(job.config.run_dir, tmp_path / "adapter", adapter=True).path
    torch.testing.assert_close(load(out)(IDS), logits_of(state), rtol=0, atol=1e-4)


def test_a_resume_keeps_the_base_which_is_fp32_by_default(prepare, saved, tmp_path):
    prepare(saved("llama"), model={"lora": {}})
    assert json.loads((tmp_path / "run" / "run.json").read_text())["config"]["model"]["lora"]["base"] == "fp32"
    with pytest.raises(InputError, match=r"`model.lora.base` was fp32 and is now nf4. Change"):
        prepare(saved("llama"), model={"lora": {"base": "nf4"}})


def test_a_missing_library_or_a_wrong_kernel_is_named(prepare, saved, monkeypatch):
    words = packing.pack(torch.ones(64), "nf4")
    packing._check_kernel.cache_clear()
    monkeypatch.setattr(packing, "_dequantised", lambda _, scales, __: torch.zeros(len(scales), 64))
    with pytest.raises(RunFailed, match="gives wrong values"):
        packing.unpack(words, "nf4", (64,), torch.float32)
    monkeypatch.setattr(model_config, "find_spec", lambda name: None if name == "bitsandbytes" else name)
    with pytest.raises(InputError, match=r"nightrun\[nf4\]"):
        prepare(saved("llama"), model={"lora": {"base": "nf4"}})
