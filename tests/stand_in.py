"""A stand-in for a CUDA card, so that the code for one runs where there is none.

Its tensors are in host memory, which is marked as the card's. Like a card, it refuses an operation
on tensors of two devices, `numpy()`, and any wait for the host under `set_sync_debug_mode` or in a
capture. Its graphs replay the recorded operations on the recorded memory, and run no Python. It
knows nothing of streams, of speed, or of the limits and rounding of CUDA's own kernels.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # optimisers load it, and it must not look for the card
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_COPIES = {"copy_", "_foreach_copy_", "__getitem__", "__setitem__"}  # the host may be their source
_UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)  # of vmap
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def on_card(tensor):
    return getattr(_memory(tensor), "on_card", False)


def _mark(tensor):
    _memory(tensor).on_card = True


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_card = torch.device(device).type == "cuda"
        return generator


class Card(TorchFunctionMode):
    """Follows each tensor's device through the calls that Python makes."""

    def __init__(self):
        super().__init__()
        self._watch = None

    def set_sync_debug_mode(self, mode):
        if self._watch:
            self._watch.__exit__(None, None, None)
        self._watch = _NoWaiting().__enter__() if mode == "error" else None

    def _wait(self, name):
        if self._watch:
            raise RuntimeError(f"{name} synchronises the card with the host")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            there = on_card(args[0])
            facts = {"device": CARD if there else HOST, "is_cuda": there, "is_cpu": not there}
            return facts[function.__self__.__name__]
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        given = list(tensors_in([*args, *kwargs.values()]))
        there = any(map(on_card, given))
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
            if name in ("tensor", "as_tensor"):
                learned = kwargs.pop("requires_grad", False)
                made = self._move("cuda" if there else "cpu", function(*args, **kwargs))
                return made.requires_grad_() if learned else made
        elif there:
            self._check(name, given)
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_card", False) != there:
            raise RuntimeError(f"{name} got a generator of another device")
        result = function(*args, **kwargs)
        if there and name not in ("copy_", "_foreach_copy_"):
            for tensor in tensors_in([result]):
                _mark(tensor)
        return result

    def _check(self, name, given):
        """Of a call with some tensor on the card."""
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the card cannot be read by NumPy")
        strays = [tensor for tensor in given if tensor.dim() and not on_card(tensor)]
        copies = name in _COPIES and (on_card(given[0]) or "copy" in name)
        changes_host = name.endswith("_") and not name.endswith("__") and not on_card(given[0])
        if (strays or changes_host) and not copies:
            raise RuntimeError(f"{name} got tensors on two devices")
        if strays or changes_host or name in _READS or name == "new_tensor":
            self._wait(name)

    def _move(self, name, tensor, *args, **kwargs):
        place, dtype = torch.device(name) if name != "to" else None, None
        if name == "to" and args and isinstance(args[0], Tensor):
            place, dtype = CARD if on_card(args[0]) else HOST, args[0].dtype
        elif name == "to":
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            place, dtype, *_ = torch._C._nn._parse_to(*args, **options)
        there = on_card(tensor) if place is None else place.type == "cuda"
        if moves := there != on_card(tensor):
            self._wait("a copy")
        result = tensor.to(dtype or tensor.dtype, copy=moves or kwargs.get("copy", False))
        if there:
            _mark(result)
        return result

    @contextmanager
    def capture(self, graph, **_):
        self.set_sync_debug_mode("error")
        try:
            with graph:
                yield
        finally:
            self.set_sync_debug_mode("default")


class _NoWaiting(TorchDispatchMode):
    """Refuses operations whose shape or Python value depends on the data, even within others."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if waits and any(map(on_card, tensors_in(args))):
            raise RuntimeError(f"{function} synchronises the card with the host")
        return function(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self._calls.append((function, args, kwargs or {}, list(tensors_in([result]))))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, places in self._calls:
                found = tensors_in([function(*args, **kwargs)])
                for place, value in zip(places, found, strict=True):
                    place.data.copy_(value)


@contextmanager
def stand_in_card():
    card, stream = Card(), SimpleNamespace(wait_stream=lambda other: None)
    autocast, grouped = torch.autocast, torch._C._group_tensors_by_device_and_dtype
    generator = torch.default_generator  # it draws for both devices

    def grouped_by_device(lists, *options):
        place = lists[0][0].device
        return {(place, dtype): group for (_, dtype), group in grouped(lists, *options).items()}

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: (7, 5),  # too old for Triton's kernels
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device: generator.get_state(),
        "set_rng_state": lambda state, device: generator.set_state(state),
        "set_sync_debug_mode": card.set_sync_debug_mode,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": card.capture,
    }
    with ExitStack() as held:
        for patch in (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch("torch.Generator", _Generator),
            mock.patch("torch.autocast", lambda _, *args, **rest: autocast("cpu", *args, **rest)),
            mock.patch("torch._C._group_tensors_by_device_and_dtype", grouped_by_device),
        ):
            held.enter_context(patch)
        held.enter_context(card)
        yield
