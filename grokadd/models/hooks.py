"""Named places in a model where a torch hook can read an activation, or replace it."""

from torch import nn


class HookPoint(nn.Identity):
    """Passes its input on. It has no weights, so it adds nothing to a `state_dict`."""

    @property
    def hooked(self) -> bool:
        forward = self._forward_hooks or self._forward_pre_hooks
        return bool(forward or self._backward_hooks or self._backward_pre_hooks)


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
        self.hook_pre = HookPoint()  # (batch, position, feed-forward width), before the GELU
        self.hook_post = HookPoint()  # and after it
