"""Position codes that are more than a table with a row for each place."""

import torch
from torch import Tensor

from grokadd.models.config import ModelConfig

_DIGITS = 10  # the tokens below this are digits


def sinusoidal_positions(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].contiguous()


def rotated(x: Tensor, sinusoids: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021), for queries or keys (batch, position, head, width)."""
    sin, cos = sinusoids[: x.shape[1], None].unflatten(-1, (-1, 2)).unbind(-1)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def _columns(tokens: Tensor) -> Tensor:
    """Of `BOS a + b = c` with c's digits reversed, as the sum would be written out by hand.

    The start token has column 0, which is that of the last carry. `+` and `=` follow the units.
    """
    index, is_sign = torch.arange(tokens.shape[1], device=tokens.device), tokens >= _DIGITS
    part = is_sign.cumsum(dim=1)  # 1 for a, 2 for b, and more for the answer
    place = index - (index * is_sign).cummax(dim=1).values  # from 1 within a number
    digits = (part == 1).sum(dim=1, keepdim=True) - 1
    return torch.where(is_sign | (part > 2), 1 + digits - place, place) * (index > 0)


def coupled_positions(tokens: Tensor, config: ModelConfig, draws: Tensor | None = None) -> Tensor:
    """Position coupling (Cho et al. 2024): the tokens of a column share a position.

    `draws`, one in [0, 1) for each row, shift it at random and round the table, so that training on
    short sums uses every position. The start token has a position of its own, unless attention is
    local: then it marks its column, since a model could not tell an empty one by what is far off.
    """
    ring = config.position_count - 1
    shift = 0 if draws is None else (draws[:, None] * ring).long()
    found = 1 + (_columns(tokens) + shift) % ring
    if not config.locality:
        found[:, 0] = 0
    return found


def column_bias(tokens: Tensor, locality: float) -> Tensor:
    """Added to attention's scores, as in ALiBi (Press et al. 2022): (batch, 1, query, key).

    Columns that are far apart never meet in a short sum, so nothing else keeps their scores low.
    """
    columns = _columns(tokens)
    return -float(locality) * (columns[:, None, :, None] - columns[:, None, None]).abs()
