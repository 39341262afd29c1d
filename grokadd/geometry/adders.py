"""Models as the patching test asks for them: our own, and causal language models.

A language model is loaded through transformers. Code that comes with it never runs.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from string import Formatter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from grokadd.geometry.hub import model_file
from grokadd.geometry.layers import MIN_NUMBERS, Numbers, Reading
from grokadd.models.tracing import Edit, run_with_hooks, stream_names
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Task
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError

TASK_PAIRS = 500


class TaskAdder:
    """An `Adder` over the first `count` numbers that have tokens, on some of `problems`.

    A reply may have several tokens. The logit is that of the first in which the two replies differ,
    and the source's answer wins only if the model writes all of it.
    """

    def __init__(self, model: Transformer, task: Task, problems: Problems, count: int) -> None:
        self.model, self.task, self.numbers = model, task, np.arange(count)
        self._problems = problems[problems[:, 0] < count].astype(np.int64)
        each = np.repeat(problems[:1], count, axis=0)
        each[:, 0] = self.numbers
        tokens = task.encode(each).tokens
        self._position = int(np.argmax(tokens[0] != tokens[1]))
        start = self._tensor(tokens[:, : self._position + 1])
        trace = run_with_hooks(model, start, names=stream_names(model))
        self.streams = torch.stack(list(trace.values()))[:, :, -1].double().cpu().numpy()

    def _tensor(self, tokens: np.ndarray) -> Tensor:
        return torch.from_numpy(tokens).long().to(self.model.device)

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        base = rng.permutation(self._problems)[:TASK_PAIRS]
        source = base.copy()
        source[:, 0] = rng.choice(self.numbers, len(base))
        differ = self.task.answers(base) != self.task.answers(source)
        return base[differ], source[differ]

    def read(
        self, base: Numbers, source: Numbers, patch: tuple[int, Floats] | None = None
    ) -> Reading:
        both = self.task.encode(np.concatenate([base, source]))
        own, wanted = both[: len(base)], both[len(base) :]
        inputs, targets = wanted.tokens[:, :-1].copy(), wanted.tokens[:, 1:]
        inputs[:, self._position] = own.tokens[:, self._position]
        edits: dict[str, Edit] = {}
        if patch is not None:
            layer, vectors = patch

            def replace(stream: Tensor) -> None:
                stream[:, self._position] = torch.from_numpy(vectors).to(stream)

            edits[f"blocks.{layer}.hook_resid_pre"] = replace
        logits = run_with_hooks(self.model, self._tensor(inputs), edits).logits.cpu().numpy()
        scored, rows = wanted.scored_mask(), np.arange(len(base))
        parting = (scored & (targets != own.tokens[:, 1:])).argmax(axis=1)
        wins = ((logits.argmax(axis=-1) == targets) | ~scored).all(axis=1)
        return Reading(logits[rows, parting, targets[rows, parting]].astype(float), wins)


@contextmanager
def _within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise InputError(
            "the GPU ran out of memory for this model; give --device cpu, or a smaller model"
        ) from None


@dataclass(frozen=True)
class LanguageModel:
    tokenizer: Any
    model: Any
    blocks: Sequence[nn.Module]

    @torch.no_grad()
    @_within_gpu_memory()
    def next_logits(self, rows: list[list[int]]) -> NDArray[np.float64]:
        """(rows, vocabulary): the logits after each row of tokens. All rows have one length."""
        tokens = torch.tensor(rows, device=self.model.device)
        savings = {"logits_to_keep": 1, "use_cache": False}
        accepted = inspect.signature(self.model.forward).parameters
        options = {name: value for name, value in savings.items() if name in accepted}
        output = self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
        logits = output.logits[:, -1].cpu().double().numpy()
        if np.isnan(logits).any():
            raise InputError("the model's logits hold NaN; give another model or --revision")
        return logits


def _blocks(model: Any, name: str) -> list[nn.Module]:
    """Architectures name their list of layers differently, so it is found by its length."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise InputError(f"found no list of layers in {name}; drop --layers and --patch")


@_within_gpu_memory()
def load_language_model(name: str, revision: str | None, device: str) -> LanguageModel:
    """`name` is on the hub, or a folder. Weights take four bytes each, however they are stored."""
    if not find_spec("transformers"):
        raise InputError(
            "--layers and --patch need one more package; run: pip install transformers"
        )
    model_file(name, ["config.json"], revision)  # explains a wrong name, revision or login

    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else name
    options = {"revision": revision, "trust_remote_code": False}
    try:
        # Half precision overflows in some models, and its rounding would blur small patches.
        model, loading = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and its file readers share no base class
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs its own code, which is never run; drop --layers and --patch"
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {name} ({reason}); give a causal language model") from None
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them at random
        raise InputError(f"{name} lacks the weights {missing[0]}; give a causal language model")
    if not tokenizer.is_fast:
        raise InputError(f"found no tokenizer.json of {name}; give a model that has it")
    return LanguageModel(tokenizer, model.to(device).eval(), _blocks(model, name))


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


def _batches(rows: list[list[int]]) -> list[NDArray[np.intp]]:
    """The indices of rows that have one length, so that no padding is needed."""
    lengths = np.array([len(tokens) for tokens in rows])
    groups = (np.flatnonzero(lengths == length) for length in np.unique(lengths))
    return [part for each in groups for part in np.array_split(each, -(-len(each) // _BATCH))]


class LanguageAdder:
    """An `Adder` over the numbers below `count`, each read at its last token where `prompt` has a.

    Only numbers of one token are patched, since a longer one would leave its first digits behind.

    Attributes:
        lengths: How many tokens each of `numbers` takes, with a space that only some have apart.
    """

    def __init__(self, language: LanguageModel, prompt: str, count: int) -> None:
        self._language, self._pieces = language, prompt_pieces(prompt)
        spelled = {a: found for a in range(count) if (found := self._spell(a))}
        if len(spelled) < MIN_NUMBERS:
            raise InputError(
                f"the tokenizer spells only {len(spelled)} of {count} numbers in the prompt, and "
                f"the fit needs {MIN_NUMBERS}; try another --prompt or model, or more --numbers"
            )
        rows = [tokens for tokens, _ in spelled.values()]
        self.numbers, self.streams = np.array(list(spelled)), self._streams(rows)
        self._position = min(map(len, rows)) - 1  # of the shortest numbers' last token
        # All in one form, since a patch cannot turn " 10" into " ", "11".
        self._starts = {
            a: tokens
            for a, (tokens, length) in spelled.items()
            if (len(tokens) - 1, length) == (self._position, 1)
        }
        fewest = min(length for _, length in spelled.values())
        self.lengths = np.array([len(tokens) - 1 - self._position + fewest for tokens in rows])
        self._check_causal(rows[0], next(row[-1] for row in rows if row[-1] != rows[0][-1]))

    def _spell(self, *numbers: int) -> tuple[list[int], int] | None:
        """The prompt's tokens up to the last of `numbers`, and how many of them spell that one.

        None if some token of it is unknown, or holds other text too.
        """
        pairs, tokenizer = zip(self._pieces, numbers, strict=False), self._language.tokenizer
        text, digits = "".join(f"{piece}{number}" for piece, number in pairs), str(numbers[-1])
        encoded = tokenizer(text, return_offsets_mapping=True)
        spans, first_digit = encoded["offset_mapping"], len(text) - len(digits)
        own = [index for index, (_, stop) in enumerate(spans) if stop > first_digit]
        if not own or text[spans[own[0]][0] :].lstrip(" ") != digits:
            return None
        tokens = list(encoded["input_ids"][: own[-1] + 1])
        is_known = re.sub(r"\D", "", tokenizer.decode(tokens[own[0] :])) == digits
        return (tokens, len(own)) if is_known else None

    def _before_layer(self, layer: int, visit: Callable[[Tensor], Tensor]) -> Any:
        def hook(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (visit(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": visit(kwargs["hidden_states"])}

        return self._language.blocks[layer].register_forward_pre_hook(hook, with_kwargs=True)

    def _streams(self, rows: list[list[int]], position: int = -1) -> Floats:
        """At one position of each row, by default its last.

        Through hooks, since the last of a model's own `hidden_states` is after its norm.
        """
        blocks, seen = self._language.blocks, []

        def keep(stream: Tensor) -> Tensor:
            seen.append(stream[:, position].cpu().double())
            return stream

        def keep_output(block: nn.Module, inputs: object, output: Any) -> None:
            keep(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as stack:
            for layer in range(len(blocks)):
                stack.enter_context(self._before_layer(layer, keep))
            stack.enter_context(blocks[-1].register_forward_hook(keep_output))
            for batch in (batches := _batches(rows)):
                self._language.next_logits([rows[row] for row in batch])
        count, order = len(blocks) + 1, np.argsort(np.concatenate(batches))
        return np.stack([torch.cat(seen[stream::count]).numpy()[order] for stream in range(count)])

    def _check_causal(self, row: list[int], token: int) -> None:
        one, other = self._streams([[*row, row[-1]], [*row, token]], -2)[-1]
        if not np.allclose(one, other, rtol=1e-4, atol=1e-5 * np.abs(one).max()):
            raise InputError("this model's tokens see later ones; give a causal language model")

    def _problem_tokens(self, a: int, b: int) -> list[int] | None:
        """With the answer last; None if it is split, or a is spelled otherwise than when alone."""
        tokens, length = self._spell(a, b, a + b) or ([], 0)
        return tokens if length == 1 and tokens[: self._position + 1] == self._starts[a] else None

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        kept: list[tuple[int, int, int]] = []
        draws = 20 * PAIRS if self._starts else 0
        for a, other, b in rng.choice(list(self._starts), (draws, 3)).tolist():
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
        found = Reading(np.empty(len(base)), np.empty(len(base), bool))
        for rows in _batches(prompts):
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
