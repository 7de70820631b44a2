"""`eval --text`, beside a plain computation with transformers."""

import csv
import gzip
import json
import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers.chat_habits import HABITS, byte_tokenizer
from helpers.exportable import save_bpe
from helpers.mds_writer import write_mds
from helpers.saved_models import random_model
from helpers.task_files import write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig
from typer.testing import CliRunner

from nightrun.cli import app
from nightrun.config.data import SourceConfig
from nightrun.data.prepare import pieces
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError
from nightrun.evals import pack_reader
from nightrun.evals.kinds import Options
from nightrun.evals.perplexity import passages, scoring
from nightrun.evals.perplexity.passages import Passage, TextSource
from nightrun.evals.perplexity.windows import Windows
from nightrun.evals.runner import Hardware, Runner
from nightrun.models.loading.sources import Source, read_source
from nightrun.models.plain_predictor import PlainPredictor
from nightrun.models.predictor import DecoderPredictor

BYTES = load_tokenizer("bytes")
DOCUMENTS = ["the owl watches the tower, naïvely 🦉. " * 9, "a", "one moth\nfollows her lamp", "the night " * 30]


def scored(model, path, workers=1, source=None, **options):
    model = model if isinstance(model, Source) else Source("model", DecoderPredictor(model), BYTES)
    text = path if isinstance(path, TextSource) else TextSource(SourceConfig(path=str(path), **source or {}))
    return scoring.score_text(Runner(model, Hardware("cpu", workers, "fp32")), text, Options(**options))


def prepare(source, out):
    arguments = ["data", "prepare", str(source), "--out", str(out), "--shard-tokens", "256", "--cores", "1"]
    assert CliRunner().invoke(app, arguments).exit_code == 0


@pytest.fixture
def documents(tmp_path):
    return write_rows(tmp_path / "documents.jsonl", [{"text": text} for text in DOCUMENTS])


@torch.no_grad()
def plain_nats(model, ids, window, stride, start=()):
    """Slide a window over one document, as transformers' guide to perplexity does."""
    total, done = 0.0, 1
    while done < len(ids):
        end = min(len(ids), done + min(stride, window - len(start)) if done > 1 else window + 1)
        seen = ids[:end] if done == 1 else [*start, *ids[end - window - 1 + len(start) : end]]
        logits = model(torch.tensor([seen[:-1]])).logits[0, done - end :].double()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[done:end]), reduction="sum").item()
        done = end
    return total


@pytest.mark.parametrize(("kind", "starts"), [("llama", True), ("gpt2", False)])
def test_the_figures_are_those_of_plain_passes_of_transformers(tmp_path, documents, monkeypatch, kind, starts):
    save_bpe(folder := tmp_path / "model", starts=starts)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "max_position_embeddings": 24}
    shape |= {"vocab_size": len(tokenizer), "initializer_range": 0.3, "intermediate_size": 32}
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config({"llama": LlamaConfig, "gpt2": GPT2Config}[kind](**shape)).eval()
    theirs.save_pretrained(folder)
    ours, start = read_source(str(folder)), tokenizer.encode("")
    encoded = [(start or [tokenizer.eos_token_id]) + tokenizer.encode(text)[len(start) :] for text in DOCUMENTS]
    monkeypatch.setattr(pack_reader, "_MOST_LOGITS", 7 * len(tokenizer))
    for options, window, stride in (({}, 24, 12), ({"window": 10, "stride": 10}, 10, 10), ({"stride": 5}, 24, 5)):
        found = scored(ours, documents, **options)
        nats = sum(plain_nats(theirs, ids, window, stride, start) for ids in encoded)
        tokens, size = sum(len(ids) - 1 for ids in encoded), len("".join(DOCUMENTS).encode())
        expected = {"loss": nats / tokens, "perplexity": math.exp(nats / tokens), "tokens": tokens, "bytes": size}
        expected |= {"bits_per_byte": nats / math.log(2) / size, "documents": 4, "window": window, "stride": stride}
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="reads 24 tokens at most"):
        scored(ours, documents, window=25)


@pytest.mark.parametrize("seed", range(20))
def test_every_token_is_scored_once_however_a_document_arrives(seed):
    draw = random.Random(seed)
    length = draw.randint(2, 12)
    windows = Windows(length, draw.randint(1, length), draw.choice([(), (0,)]))
    tokens = np.arange(draw.randint(2, 80), dtype=np.int32)
    parts = np.split(tokens, sorted(draw.choices(range(1, len(tokens) + 1), k=4)))
    found = list(windows.of([Passage(part, part > 0, 0, part is parts[-1]) for part in parts] * 2))
    assert [token for each in found for token in each.tokens[each.scored]] == [*tokens[1:], *tokens[1:]]
    assert {len(each.tokens) for each in found} == {min(length + 1, len(tokens))}
    whole = list(windows.of([Passage(tokens, tokens > 0, 0, True)] * 2))
    assert [each.tokens.tolist() for each in found] == [each.tokens.tolist() for each in whole]


def test_the_same_text_has_the_same_figures_in_every_format(tmp_path, documents, monkeypatch):
    model, rows = random_model(), [{"id": "7", "text": text} for text in DOCUMENTS]
    expected = scored(model, documents)
    assert (expected["window"], expected["tokens"]) == (16, len("".join(DOCUMENTS).encode()))
    (tmp_path / "files").mkdir()
    for number, text in enumerate(DOCUMENTS):
        (tmp_path / "files" / f"{number}.txt").write_text(text)
    with open(tmp_path / "table.csv", "w", newline="", encoding="utf-16") as table:
        csv.writer(table).writerows([["id", "body"], *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "table.parquet")
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(documents.read_bytes()))
    stream = [token for text in DOCUMENTS for token in (*text.encode(), BYTES.end_id)]
    write_mds(tmp_path / "mds", [[stream[:100], stream[100:300]], [stream[300:]]])
    prepare(documents, tmp_path / "shards")
    monkeypatch.setattr(passages, "_BLOCK_TOKENS", 37)
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 64)
    monkeypatch.setattr(pieces, "LEAD_CHARACTERS", 8)
    for name in ("files", "files/*.txt", "table.parquet", "packed.jsonl.gz", "mds", "shards"):
        assert scored(model, tmp_path / name) == expected, name
    assert scored(model, f"file://{documents}") == expected
    assert scored(model, tmp_path / "table.csv", source={"field": "body", "encoding": "utf-16"}) == expected
    assert scored(model, tmp_path / "shards", limit=2) == scored(model, documents, limit=2) != expected
    assert scored(model, documents, workers=3) == expected

    other = Source("other", DecoderPredictor(random_model(vocab_size=300)), byte_tokenizer(tmp_path))
    with pytest.raises(InputError, match=r"shards: it was prepared with another tokenizer.*Name the raw files"):
        scored(other, tmp_path / "shards")
    scored(model, ids := TextSource(SourceConfig(path=str(tmp_path / "mds"))))
    with pytest.raises(InputError, match="the models have different tokenizers"):
        scored(other, ids)


def test_a_tokenizer_that_drops_text_is_still_charged_for_the_files_bytes(tmp_path):
    from tokenizers import normalizers

    save_bpe(tmp_path / "model", normalizer=normalizers.Replace("  ", " "))
    tokenizer = load_tokenizer(str(tmp_path / "model"))
    (tmp_path / "text.txt").write_text("the  owl  é")
    model = Source("model", DecoderPredictor(random_model(vocab_size=tokenizer.vocab_size)), tokenizer)
    assert scored(model, tmp_path / "text.txt")["bytes"] == 12


def test_chat_records_are_scored_on_their_answers_and_the_ends_of_those(tmp_path):
    tokenizer = byte_tokenizer(tmp_path).with_chat_template(HABITS["plain"])
    model, texts = random_model(vocab_size=tokenizer.vocab_size), ["Who?", "the owl é", "And then?", "a fox"]
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": messages}, {"messages": messages[:1]}])
    found, nats = scored(Source("model", DecoderPredictor(model), tokenizer), path, window=200), 0.0
    for turn in (1, 3):
        answer = [*tokenizer.encode(texts[turn]), tokenizer.vocabulary["<|e|>"]]
        logits = model(torch.tensor([tokenizer.chat_prompt(messages[:turn]) + answer[:-1]]))[0, -len(answer) :]
        nats += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
    assert (found["form"], found["tokens"], found["bytes"]) == ("chat", 17, 15)
    assert found["loss"] == pytest.approx(nats / 17, rel=1e-5) and "1 record with no answer" in found["notes"][0]
    assert scored(Source("model", DecoderPredictor(model), tokenizer), path, window=4)["tokens"] == 17


def test_a_preference_pair_is_scored_on_its_chosen_answer_raw_or_prepared(tmp_path):
    model, rows = random_model(), [{"prompt": "Who?", "chosen": text, "rejected": "No."} for text in DOCUMENTS[1:3]]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    chats = write_rows(tmp_path / "chats.jsonl", [{"prompt": row["prompt"], "response": row["chosen"]} for row in rows])
    prepare(pairs, tmp_path / "shards")
    found = scored(model, pairs)
    assert found == scored(model, tmp_path / "shards") and found["form"] == "pairs"
    assert found | {"form": "chat", "notes": []} == scored(model, chats)


def test_a_model_of_your_own_gives_the_same_figures(documents):
    model = random_model()
    own = Source("own", PlainPredictor(model, 257, 16), BYTES)
    assert scored(own, documents)["loss"] == pytest.approx(scored(model, documents)["loss"], rel=1e-5)
    with pytest.raises(InputError, match="reads 16 tokens at most"):
        scored(own, documents, window=17)


def test_a_bad_record_is_named_or_counted_and_a_ruined_model_has_no_figures(tmp_path, documents):
    documents.write_text(documents.read_text() + "{broken\n")
    with pytest.raises(InputError, match=r"--text .*documents.jsonl, line 5"):
        scored(model := random_model(), documents)
    model.transformer.wte.weight[0] = math.nan
    found = json.loads(json.dumps(scored(model, documents, source={"skip_bad_records": True}), allow_nan=False))
    assert (found["loss"], found["documents"]) == (None, 4) and "1 bad record" in found["notes"][0]
    (tmp_path / "blank.txt").write_text("\n")
    with pytest.raises(InputError, match="holds no text"):
        scored(model, tmp_path / "blank.txt")
