"""A whole causal language model, through transformers. Code that comes with a model never runs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from grokadd.readers.hub import model_file
from smoothrate._runkit.checks import InputError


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
