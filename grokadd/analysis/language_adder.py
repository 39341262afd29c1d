"""A causal language model, as the patching test of `layer_patching` asks for it."""

from collections.abc import Callable
from contextlib import ExitStack
from string import Formatter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.analysis.layer_fits import MIN_NUMBERS, Numbers
from grokadd.analysis.layer_patching import Reading
from grokadd.analysis.spectra import Floats
from grokadd.readers.language_model import LanguageModel
from smoothrate._runkit.checks import InputError

PROMPT = "Output ONLY a number.\n{a}+{b}={c}"
SPACED_PROMPT = "Output ONLY a number. {a} + {b} = {c}"
PAIRS, _BATCH = 200, 50


def prompt_pieces(prompt: str) -> list[str]:
    """The texts before a, before b and before the answer c."""
    try:
        parts = list(Formatter().parse(prompt))
    except ValueError:
        parts = []
    if [name for _, name, *_ in parts] != ["a", "b", "c"]:
        raise InputError(f"prompt is {prompt!r}; write it like '{{a}}+{{b}}={{c}}', ending in c")
    return [text for text, *_ in parts]


class LanguageAdder:
    """An `Adder` over those numbers below `count` that are one token where `prompt` has a."""

    def __init__(self, language: LanguageModel, prompt: str, count: int) -> None:
        self._language, self._pieces = language, prompt_pieces(prompt)
        spelled = {a: self._spell(a) for a in range(count)}
        whole = {a: tokens for a, tokens in spelled.items() if tokens is not None}
        # All in one form: a mix of " 10" and " ", "11" could fake a period.
        contexts = [tuple(tokens[:-1]) for tokens in whole.values()]
        context = max(dict.fromkeys(contexts), key=contexts.count, default=())
        self._starts = {a: tokens for a, tokens in whole.items() if tuple(tokens[:-1]) == context}
        if len(self._starts) < MIN_NUMBERS:
            raise InputError(
                f"only {len(self._starts)} of {count} numbers are one token in the prompt, and "
                f"the fit needs {MIN_NUMBERS}; try another --prompt or model, or more --numbers"
            )
        self.numbers, self._position = np.array(list(self._starts)), len(context)
        self.streams = self._streams(list(self._starts.values()))
        self._check_causal()

    def _spell(self, *numbers: int) -> list[int] | None:
        """The prompt's tokens, up to the last of `numbers`; None if that is not one token."""
        pairs = zip(self._pieces, numbers, strict=False)
        text, digits = "".join(f"{piece}{number}" for piece, number in pairs), str(numbers[-1])
        encoded = self._language.tokenizer(text, return_offsets_mapping=True)
        for index, (start, stop) in enumerate(encoded["offset_mapping"]):
            if stop == len(text) and text[start:stop].lstrip(" ") == digits:
                tokens = list(encoded["input_ids"][: index + 1])
                is_known = self._language.tokenizer.decode(tokens[-1:]).strip() == digits
                return tokens if is_known else None
        return None

    def _before_layer(self, layer: int, visit: Callable[[Tensor], Tensor]) -> Any:
        def hook(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (visit(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": visit(kwargs["hidden_states"])}

        return self._language.blocks[layer].register_forward_pre_hook(hook, with_kwargs=True)

    def _streams(self, rows: list[list[int]]) -> Floats:
        """Through hooks, since the last of a model's own `hidden_states` is after its norm."""
        blocks, seen = self._language.blocks, []

        def keep(stream: Tensor) -> Tensor:
            seen.append(stream[:, self._position].cpu().double())
            return stream

        def keep_output(block: nn.Module, inputs: object, output: Any) -> None:
            keep(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as stack:
            for layer in range(len(blocks)):
                stack.enter_context(self._before_layer(layer, keep))
            stack.enter_context(blocks[-1].register_forward_hook(keep_output))
            for start in range(0, len(rows), _BATCH):
                self._language.next_logits(rows[start : start + _BATCH])
        count = len(blocks) + 1
        return torch.stack([torch.cat(seen[stream::count]) for stream in range(count)]).numpy()

    def _check_causal(self) -> None:
        first, second, *_ = self._starts.values()
        one, other = self._streams([[*first, first[-1]], [*first, second[-1]]])[-1]
        if not np.allclose(one, other, rtol=1e-4, atol=1e-5 * np.abs(one).max()):
            raise InputError("this model's tokens see later ones; give a causal language model")

    def _problem_tokens(self, a: int, b: int) -> list[int] | None:
        """With the answer last; None if it is split, or a is spelled otherwise than when alone."""
        tokens = self._spell(a, b, a + b)
        return tokens if tokens and tokens[: self._position + 1] == self._starts[a] else None

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        kept: list[tuple[int, int, int]] = []
        for a, other, b in rng.choice(self.numbers, (20 * PAIRS, 3)).tolist():
            if a != other and self._problem_tokens(a, b) and self._problem_tokens(other, b):
                kept.append((a, other, b))
            if len(kept) == PAIRS:
                break
        triples = np.array(kept, np.int64).reshape(-1, 3)
        return triples[:, [0, 2]], triples[:, 1:]

    def read(
        self, base: Numbers, source: Numbers, patch: tuple[int, Floats] | None = None
    ) -> Reading:
        prompts, answered = (
            [self._problem_tokens(a, b) or [] for a, b in rows.tolist()] for rows in (base, source)
        )
        answers = np.array([tokens[-1] for tokens in answered])
        lengths = np.array([len(tokens) for tokens in prompts])
        found = Reading(np.empty(len(base)), np.empty(len(base), bool))
        for length in np.unique(lengths):  # so that no padding is needed
            alike = np.flatnonzero(lengths == length)
            for rows in np.array_split(alike, -(-len(alike) // _BATCH)):
                part = None if patch is None else (patch[0], patch[1][rows])
                logits = self._patched_logits([prompts[row][:-1] for row in rows], part)
                found.logits[rows] = logits[np.arange(len(rows)), answers[rows]]
                found.wins[rows] = logits.argmax(axis=1) == answers[rows]
        return found

    def _patched_logits(self, rows: list[list[int]], patch: tuple[int, Floats] | None) -> Floats:
        if patch is None:
            return self._language.next_logits(rows)
        layer, vectors = patch

        def replace(stream: Tensor) -> Tensor:
            stream = stream.clone()
            stream[:, self._position] = torch.from_numpy(vectors).to(stream)
            return stream

        with self._before_layer(layer, replace):
            return self._language.next_logits(rows)
