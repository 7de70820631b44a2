"""Plans for a Hugging Face model, from its config alone."""

import json

import pytest
import yaml
from helpers.hf_models import save_hf_model

from nightrun.config.load import config_from
from nightrun.errors import InputError
from nightrun.lm import starting_model
from nightrun.lm.job import prepare_language_model_job
from nightrun.models.loading.pin import outcome_of
from nightrun.plan.planner import make_plan
from nightrun.plan.request import Request
from nightrun.plan.wording import describe_plan
from nightrun.plan.writing import write_config

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
MIXTRAL = LLAMA_3_8B | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}


def planned(model, *overrides, **request):
    calm = ["failure_rate=0", "outage_days=never"]
    return make_plan(Request(model=model and str(model), overrides=overrides, assume=calm, **request))


@pytest.mark.parametrize(
    ("config", "parameters", "gpu"), [(LLAMA_3_8B, 8_030_261_248, "l4"), (MIXTRAL, 46_702_792_704, "a100-80gb")]
)
def test_a_large_model_fits_one_card_only_in_nf4(tmp_path, config, parameters, gpu):
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"or set `model.lora.base: nf4`"):
        planned(file, "model.lora={}", gpu=gpu, gpus=1)
    plan = planned(tmp_path, "model.lora.base=nf4", gpu=gpu)
    found, text = plan.as_json(), describe_plan(plan)
    assert (found["gpus"], found["parameters"] - found["trained_parameters"]) == (1, parameters)
    assert 0.56 < found["frozen_bytes"] / parameters < 0.76 and found["frozen_bytes"] < found["memory_bytes"]
    assert "in nf4" in text and "has a config and no weights" in text and "planned for 10M tokens" in text
    write_config(plan, tmp_path / "out.yaml")
    written = yaml.safe_load((tmp_path / "out.yaml").read_text())
    assert written["model"] == {"from": str(tmp_path), "lora": {"base": "nf4"}} and "tokenizer" not in written["data"]


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", {"base": "bf16"}), ("qwen3", {"base": "nf4"}), ("mixtral", None)])
def test_a_config_is_settled_as_train_would_with_the_weights(tmp_path, story, monkeypatch, kind, lora):
    monkeypatch.setattr(starting_model, "_run_pinner", outcome_of)
    shape = {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 40} if kind == "qwen3" else {}
    save_hf_model(folder := tmp_path / "model", kind, **shape)
    model = {"from": str(folder), "lora": lora} | ({} if lora else {"router_aux_loss_coef": 0.01})
    content = {"run_dir": str(tmp_path / "run"), "model": model, "data": {"sources": {"story": str(story)}}}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(content))
    real = prepare_language_model_job(config_from(content), None).config
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(starting_model, "_run_pinner", None)
    outlined = planned(None, config=file, gpu="cpu").setting.subject.config
    leave_out = {"model": {"base": {"digest"}}}
    assert outlined.model_dump(exclude=leave_out) == real.model_dump(exclude=leave_out)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "Cannot read"),
        ("{}", "has no model_type"),
        ('{"model_type": "t5"}', "not a causal language model"),
        ('{"model_type": "gpt2", "n_layer": 100000000}', "layers"),
        ('{"model_type": "gpt2", "n_embd": 7}', "cannot build it"),
        (None, "no config.json was found"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, content, complaint):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=complaint):
        planned(tmp_path)
