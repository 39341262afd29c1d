"""Named places in a model where a torch hook can read an activation, or replace it."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Whether the module itself has a forward or backward hook. torch has no public way to ask."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(module, f"_{kind}_hooks") for kind in kinds)


class HookPoint(nn.Identity):
    """Passes its input on. It has no weights, so it adds nothing to a `state_dict`."""

    @property
    def hooked(self) -> bool:
        return has_hooks(self)


class AttentionPoints(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hook_q = HookPoint()  # (batch, position, head, head width), as are k, v and z
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_attn_scores = HookPoint()  # (batch, head, query, key); −∞ at later keys
        self.hook_pattern = HookPoint()  # their softmax
        self.hook_z = HookPoint()  # each head's mixture of values


class FeedForwardPoints(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hook_pre = HookPoint()  # (batch, position, feed-forward width), before GELU or ReLU
        self.hook_post = HookPoint()  # and after it
