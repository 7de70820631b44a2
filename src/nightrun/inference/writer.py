"""The decoding loop, for one text or a batch."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from nightrun.data import Tokenizer
from nightrun.data.chat_template import Message
from nightrun.errors import InputError
from nightrun.inference.draft import Completion, Draft
from nightrun.inference.predictor import Predictor
from nightrun.inference.readers import Reader
from nightrun.inference.settings import Settings

MOST_RESERVED = 4096
"""A cache starts with room for at most this many new tokens, as a huge limit usually means "until it ends"."""
BATCH_TOKENS = 32_768
"""The most that a batch's cache starts with, over all rows."""
_SORTED_BATCHES = 8  # Prompts are sorted by length only this far ahead, so that results keep coming.
_FREE_PADS = 64
_NEXT_TURN = "\nUser:"  # as the default template starts it


def unknown_token(name: str, vocab_size: int, token: int) -> InputError:
    return InputError(
        f"{name} has token ids from 0 to {vocab_size - 1}, and got {token}. Use the tokenizer that it was trained with."
    )


@dataclass(frozen=True)
class Writer:
    name: str
    predictor: Predictor
    tokenizer: Tokenizer

    def encode(self, prompt: str, settings: Settings) -> list[int]:
        # In training, a document starts after the end token of the one before.
        ids = self.tokenizer.start_ids + self.tokenizer.encode(prompt) or [self.tokenizer.end_id]
        self.check(ids, settings.max_new_tokens)
        return ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not (ids := self.tokenizer.chat_prompt(messages)):
            raise InputError(f"The chat template of {self.name} gives no text for this conversation. Repair it.")
        return ids

    def check(self, ids: Sequence[int], new_tokens: int) -> None:
        if (highest := max(ids)) >= self.predictor.vocab_size:
            raise unknown_token(self.name, self.predictor.vocab_size, highest)
        limit = self.predictor.max_length
        if limit is not None and len(ids) + new_tokens > limit:
            raise InputError(
                f"{self.name} handles {limit:,} tokens, and the prompt's {len(ids):,} with {new_tokens:,} "
                "new ones are more. Shorten the prompt or lower max_new_tokens."
            )

    def draft(self, ids: Sequence[int], settings: Settings) -> Draft:
        return Draft(self.tokenizer, ids, settings, {self.tokenizer.end_id, *self.predictor.stop_ids}, joins=True)

    def reply(self, ids: Sequence[int], settings: Settings) -> Draft:
        """For a prompt from `encode_chat`."""
        self.check(ids, settings.max_new_tokens)
        if self.tokenizer.chat_template is None:  # A base model never ends its turn, and writes the user's next.
            settings = replace(settings, stop=[*settings.stop_strings, _NEXT_TURN])
        end_ids = {*self.tokenizer.turn_end_ids, *self.predictor.stop_ids}
        return Draft(self.tokenizer, ids, settings, end_ids, joins=False)

    def stream(self, draft: Draft, reader: Reader | None = None, known: int = 0) -> Generator[str, None, None]:
        """A given `reader` has read the first `known` tokens of the prompt."""
        reader = reader or self.predictor.reader([0], capacity_for(draft))
        yield from filter(None, self._write([draft], reader, [draft.prompt[known:]]))

    def complete(self, prompts: Sequence[Sequence[int]], settings: Settings, batch_size: int) -> Iterator[Completion]:
        window = batch_size * _SORTED_BATCHES if batch_size > 1 else 1
        for first in range(0, len(prompts), window):
            drafts = [self.draft(ids, settings) for ids in prompts[first : first + window]]
            for batch in self._batches(drafts, batch_size):
                pads = [len(batch[0].prompt) - len(draft.prompt) for draft in batch]
                rows = [[0] * count + list(draft.prompt) for count, draft in zip(pads, batch, strict=True)]
                for _ in self._write(batch, self.predictor.reader(pads, capacity_for(batch[0])), rows):
                    pass
            yield from (draft.completion() for draft in drafts)

    def _batches(self, drafts: Sequence[Draft], batch_size: int) -> Iterator[list[Draft]]:
        """Each has prompts of about one length, the longest first."""
        batch: list[Draft] = []
        for draft in sorted(drafts, key=lambda each: -len(each.prompt)):
            if batch and not (len(batch) < batch_size and self._suits(batch, draft)):
                yield batch
                batch = []
            batch.append(draft)
        yield batch

    def _suits(self, batch: Sequence[Draft], draft: Draft) -> bool:
        width = len(batch[0].prompt)
        pads = width - len(draft.prompt)
        if (len(batch) + 1) * capacity_for(batch[0]) > BATCH_TOKENS or pads > max(_FREE_PADS, width // 2):
            return False
        return not pads or self.predictor.takes_pads(width + draft.most_tokens)

    def _write(self, drafts: Sequence[Draft], reader: Reader, unread: Sequence[Sequence[int]]) -> Iterator[str]:
        """Gives a piece for each token of each draft. A finished row reads filler until all are finished."""
        while not all(draft.finish for draft in drafts):
            with torch.inference_mode():  # not across a yield, where it would reach the caller
                logits = reader.read(torch.tensor(unread)).float().numpy(force=True)
            for draft, row in zip(drafts, logits, strict=True):
                if not draft.finish:
                    yield draft.advance(row[: self.tokenizer.vocab_size])  # Later rows only pad the embedding.
            unread = [draft.tokens[-1:] or [0] for draft in drafts]


def capacity_for(draft: Draft) -> int:
    return len(draft.prompt) + min(draft.most_tokens, MOST_RESERVED)
