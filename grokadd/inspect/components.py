"""What a model's parts do: attention patterns, mean ablation and the logit lens."""

from collections.abc import Sequence
from functools import partial
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.inspect.aligned import Aligned
from grokadd.models.tracing import stream_names
from grokadd.models.transformer import Transformer

LINK_EXCESS = 0.3  # attention above that of a uniform pattern, which makes a link


class Link(TypedDict):
    query: int
    key: int
    weight: float


class Component(TypedDict):
    layer: int  # from 0, as in the hook points' names
    head: int | None  # None for the MLP


class Ablation(Component):
    accuracy_cost: float  # the intact accuracy minus that with this part at its mean
    loss_cost: float  # the rise in cross-entropy, summed over the reply
    links: list[Link]  # of a head, the strongest first


class Lens(TypedDict):
    accuracy: list[list[float]]  # (stream, reply token)
    loss: list[list[float]]


def components(model: Transformer) -> list[Component]:
    heads = (*range(model.config.heads), None)
    return [
        {"layer": layer, "head": head} for layer in range(model.config.layers) for head in heads
    ]


def component_name(part: Component) -> str:
    return f"blocks.{part['layer']} " + ("MLP" if part["head"] is None else f"head {part['head']}")


def mean_attention(model: Transformer, sample: Aligned) -> NDArray[np.float32]:
    """(layer, head, query, key), averaged over the problems."""
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.config.layers)]
    trace = sample.trace(model, names=names)
    return torch.stack([trace[name].mean(dim=0) for name in names]).numpy()


def links(pattern: NDArray[np.float32], sample: Aligned) -> list[Link]:
    """Where a head looks far more than a uniform one would.

    A key is left out if it is the query itself, or comes before the first token that varies: a
    head that rests on BOS fetches nothing.
    """
    start = int((sample.inputs != sample.inputs[0]).any(dim=0).int().argmax())
    found: list[Link] = [
        {"query": query, "key": key, "weight": float(pattern[query, key])}
        for query in range(len(pattern))
        for key in range(start, query)
        if pattern[query, key] >= 1 / (query + 1) + LINK_EXCESS
    ]
    return sorted(found, key=lambda link: -link["weight"])


def _output_name(part: Component) -> str:
    return f"blocks.{part['layer']}." + ("hook_mlp_out" if part["head"] is None else "attn.hook_z")


def _set_to_mean(mean: Tensor, head: int | None, activation: Tensor) -> None:
    if head is None:
        activation[:] = mean
    else:
        activation[:, :, head] = mean[:, head]


def ablate(
    model: Transformer, sample: Aligned, reference: Aligned, parts: Sequence[Component]
) -> list[Ablation]:
    """Replace each part's output, in turn, with its mean at that position over `reference`."""
    outputs = reference.trace(model, names={_output_name(part) for part in parts})
    intact, patterns = sample.trace(model).logits, mean_attention(model, sample)
    found: list[Ablation] = []
    for part in parts:
        name, layer, head = _output_name(part), part["layer"], part["head"]
        edit = partial(_set_to_mean, outputs[name].mean(dim=0), head)
        logits = sample.trace(model, {name: edit}).logits
        rise = sample.losses(logits) - sample.losses(intact)
        found.append(
            {
                "layer": layer,
                "head": head,
                "accuracy_cost": sample.accuracy(intact) - sample.accuracy(logits),
                "loss_cost": rise.sum(dim=1).mean().item(),
                "links": [] if head is None else links(patterns[layer, head], sample),
            }
        )
    return found


@torch.no_grad()
def logit_lens(model: Transformer, sample: Aligned) -> Lens:
    """Read each residual stream through the final norm and the unembedding."""
    lens: Lens = {"accuracy": [], "loss": []}
    for stream in sample.trace(model, names=stream_names(model)).values():
        logits = model.head(model.norm(stream.to(model.device))).cpu()
        lens["accuracy"].append(sample.correct(logits).double().mean(dim=0).tolist())
        lens["loss"].append(sample.losses(logits).mean(dim=0).tolist())
    return lens
