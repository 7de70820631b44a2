"""Turns the harness's requests into tokens, by the rules of its `hf` model."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.packs import Ints

_TEXTS_AT_ONCE = 2048


class Codec:
    """A tokenizer as transformers runs it. Unlike in training, text that spells a special token is that token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        import tokenizers

        self._backend: Any = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.spec))
        self._start = np.array(tokenizer.start_ids, np.int32)
        self._start_token: str | None = tokenizer.saved_settings()["bos_token"]
        start = self._backend.token_to_id(self._start_token) if self._start_token else None
        self._prefix = tokenizer.end_id if start is None else int(start)
        self.end_text = self.decode([tokenizer.end_id], special=True)

    def decode(self, ids: Sequence[int], *, special: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=not special))

    def bare(self, texts: Sequence[str]) -> list[Ints]:
        """Encode without the start token. A text that comes several times is encoded once."""
        distinct, ids = list(dict.fromkeys(texts)), dict[str, Ints]()
        for first in range(0, len(distinct), _TEXTS_AT_ONCE):
            part = distinct[first : first + _TEXTS_AT_ONCE]
            encodings = self._backend.encode_batch_fast([*map(well_formed, part)], add_special_tokens=False)
            ids |= {text: np.array(each.ids, np.int32) for text, each in zip(part, encodings, strict=True)}
        return [ids[text] for text in texts]

    def _started(self, texts: Sequence[str], start: str | None) -> list[Ints]:
        """Encode with the start token, unless a text begins with `start`, as one from a chat template does."""
        return [
            ids if not len(self._start) or (start and text.startswith(start)) else np.concatenate([self._start, ids])
            for text, ids in zip(texts, self.bare(texts), strict=True)
        ]

    def prompts(self, texts: Sequence[str]) -> list[Ints]:
        return self._started(texts, self._start_token)

    def _scored(self, texts: Sequence[str]) -> list[Ints]:
        return self._started(texts, self.decode([self._prefix], special=True))

    def pairs(self, pairs: Sequence[Sequence[str]]) -> Iterator[tuple[Ints, int]]:
        """Yield the tokens of each context and continuation, and where the continuation starts.

        The context has the tokens that it has alone, and the continuation is what the joined text has beyond their
        number. That can lose a character at the join, but the harness's scores are made so.
        """
        contexts = self._scored([context.rstrip() for context, _ in pairs])
        wholes = self._scored([context + continuation for context, continuation in pairs])
        for (context, continuation), before, whole in zip(pairs, contexts, wholes, strict=True):
            if context:
                yield np.concatenate([before, whole[len(before) :]]), len(before)
            else:
                (alone,) = self.bare([continuation])
                yield alone if alone[:1].tolist() == [self._prefix] else np.insert(alone, 0, self._prefix), 1

    def windows(self, texts: Sequence[str], length: int) -> Iterator[list[tuple[Ints, int]]]:
        """Yield for each text the windows that score each of its tokens once. The last has a full context."""
        for ids in self._scored(texts):
            tokens, found = np.insert(ids, 0, self._prefix), []
            for done in range(1, len(tokens), length):
                end = min(done + length, len(tokens))
                begin = max(0, end - length - 1)
                found.append((tokens[begin:end], done - begin))
            yield found


def check_tokenizer_files(name: str, settings: dict[str, Any], spec: dict[str, Any]) -> None:
    """Refuse the settings under which transformers would encode or decode in another way than `Codec`."""
    processor = spec.get("post_processor") or {}
    endings = [each["single"][-1] for each in processor.get("processors", [processor]) if each.get("single")]
    unlike = {
        "puts a token after each text": any("SpecialToken" in each for each in endings)
        or processor.get("type") in ("BertProcessing", "RobertaProcessing")
        or (not processor and settings.get("add_eos_token")),
        "sets `split_special_tokens`": settings.get("split_special_tokens"),
        "sets `clean_up_tokenization_spaces`": settings.get("clean_up_tokenization_spaces")
        and spec.get("model", {}).get("type") in ("WordPiece", "Unigram", "WordLevel"),
    }
    for what, applies in unlike.items():
        if applies:
            raise InputError(
                f"The tokenizer of {name} {what}, so nightrun cannot give the harness's scores. Use `lm_eval` itself, "
                "or score the model's `nightrun export`, whose tokenizer does not."
            )
