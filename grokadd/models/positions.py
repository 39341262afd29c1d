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


def coupled_positions(tokens: Tensor, config: ModelConfig, draws: Tensor | None = None) -> Tensor:
    """Position coupling (Cho et al. 2024), for `BOS a + b = c` with c's digits reversed.

    Digits of equal significance share a position, and `+` and `=` follow the units. `draws`, one in
    [0, 1) for each row, shift it at random, so that training on short sums uses every position.
    The shift wraps round, or attention between the table's two ends would never be trained.

    No operand has a digit in the column of the last carry. A model must then tell that the sum has
    ended from attention that finds nothing, and what that returns drifts with the count of digits.
    A start token in that column gives it something to find.
    """
    index, is_sign = torch.arange(tokens.shape[1], device=tokens.device), tokens >= _DIGITS
    part = is_sign.cumsum(dim=1)  # 1 for a, 2 for b, and more for the answer
    place = index - (index * is_sign).cummax(dim=1).values  # from 1 within a number
    digits = (part == 1).sum(dim=1, keepdim=True) - 1
    ring = config.position_count - 1  # 0 is the start token's own
    shift = 0 if draws is None else (draws[:, None] * ring).long()
    found = 1 + shift + torch.where(is_sign | (part > 2), digits - place, place - 1)
    if config.start_position == "coupled":
        return 1 + torch.where(index > 0, found, shift) % ring
    return (1 + found % ring) * (index > 0)
