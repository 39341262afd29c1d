"""The parts of a step that a user may replace, and the saving of their state.

What such a part raises or returns wrongly becomes an `InputError` that names it. Its state is
stored as tensors and JSON, so nothing is pickled.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.models.model import Model
from grokadd.models.user_model import own_module
from grokadd.training.optimizer import Optimizer
from grokadd.training.settings import OptimizerSettings
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import seeded

Loss = Callable[[Tensor, Tensor], Tensor]

_OWN = "own/"  # starts the names of a user's state among an optimiser's tensors


@contextmanager
def blaming(part: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"your {part} raised {type(error).__name__}: {error}") from error


def _number(part: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, Tensor) else value)
    shown = f"a tensor {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
    raise InputError(f"your {part} gave {shown}; return one number")


def schedule_factor(schedule: Callable[[int, int], float], step: int, steps: int) -> float:
    with blaming("schedule"):
        factor = _number("schedule", schedule(step, steps))
    if not 0 <= factor < math.inf:
        raise InputError(f"your schedule gave {factor} at step {step}; give a factor of 0 or more")
    return factor


def own_loss(loss: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    with blaming("loss"):
        value = loss(logits, targets)
    _number("loss", value)
    if not (isinstance(value, Tensor) and value.requires_grad):
        raise InputError("your loss has no gradient; compute it from the logits, with torch")
    return value.reshape(())


def measure(metrics: Mapping[str, Callable[..., Any]], model: Model) -> dict[str, float | None]:
    """A value that is not finite becomes None, since JSON has no other."""
    found = {}
    for name, metric in metrics.items():
        with blaming(part := f"metric {name!r}"), seeded(0, model.device.type):
            found[name] = _number(part, metric(own_module(model).eval()))
    model.zero_grad()  # a metric may take gradients of its own
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


class _State:
    """Nested containers of numbers and tensors, to JSON and back. A weight goes by its name."""

    _CONTAINERS = (list, tuple, set, deque)

    def __init__(self, weights: Mapping[str, nn.Parameter], tensors: dict[str, Tensor]) -> None:
        self.weights, self.tensors = weights, tensors

    def pack(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if name := next((name for name, each in self.weights.items() if each is value), None):
            return {"weight": name}
        if isinstance(value, Tensor | np.ndarray | np.generic):
            self.tensors[name := f"{_OWN}{len(self.tensors)}"] = torch.as_tensor(value).detach()
            if isinstance(value, Tensor):
                return {"tensor": name, "on_cpu": value.is_cpu}
            return {"array": name}
        if isinstance(value, dict):
            return {"dict": [[self.pack(key), self.pack(each)] for key, each in value.items()]}
        if type(value) in self._CONTAINERS:
            longest = getattr(value, "maxlen", None)
            return {type(value).__name__: [*map(self.pack, value)], "maxlen": longest}
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, dict):
            return packed
        (kind, content), *_ = packed.items()
        if kind == "weight":
            return self.weights[content]
        if kind == "array":
            return self.tensors[content].numpy()[()]
        if kind == "tensor":
            device = next(iter(self.weights.values())).device
            return self.tensors[content].to("cpu" if packed["on_cpu"] else device)
        if kind == "dict":
            return {self.unpack(key): self.unpack(each) for key, each in content}
        items = map(self.unpack, content)
        if kind == "deque":
            return deque(items, packed["maxlen"])
        return {each.__name__: each for each in self._CONTAINERS}[kind](items)

    def of(self, part: Any) -> Any:
        """Its `state_dict`, or else whatever of its attributes or its closure can be saved."""
        if hasattr(part, "state_dict"):
            return self.pack(part.state_dict())
        saved = {}
        for name, value in _variables(part).items():
            with suppress(TypeError):
                saved[name] = self.pack(value)
        return saved

    def give(self, part: Any, packed: Any) -> None:
        if hasattr(part, "state_dict"):
            part.load_state_dict(self.unpack(packed))
            return
        held, cells = _variables(part), _cells(part)
        for name, each in packed.items():
            value = self.unpack(each)
            if isinstance(held.get(name), dict):  # in place, so that a defaultdict stays one
                held[name].clear()
                held[name].update(value)
            elif name in cells:
                cells[name].cell_contents = value
            else:
                setattr(getattr(part, "__self__", part), name, value)


def _cells(part: Any) -> dict[str, Any]:
    if not isinstance(part, FunctionType):
        return {}
    return dict(zip(part.__code__.co_freevars, part.__closure__ or (), strict=True))


def _variables(part: Any) -> dict[str, Any]:
    found = dict(getattr(getattr(part, "__self__", part), "__dict__", {}))
    for name, cell in _cells(part).items():
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


class OwnOptimizer(Optimizer):
    """The update with a user's gradient filter, a user's optimiser, or both."""

    def __init__(
        self,
        model: Model,
        settings: OptimizerSettings,
        optimizer: Callable[..., Any] | None,
        gradient_filter: Callable[[], Any] | None,
    ) -> None:
        super().__init__(model, settings)
        self.model, self.parts = model, dict[str, Any]()
        if optimizer is not None:
            groups = [
                {"params": members, "lr": settings.lr * factor}
                | {"weight_decay": settings.weight_decay}
                for factor, members in self.by_lr_factor().items()
            ]
            with blaming("optimizer"):
                made = self.parts["optimizer"] = optimizer(groups)
            if not (hasattr(made, "step") and hasattr(made, "param_groups")):
                raise InputError(f"your optimizer gave {made!r}; return a torch optimiser")
            # The schedule scales whatever rates it has chosen.
            self._factors = [group["lr"] / settings.lr for group in made.param_groups]
        if gradient_filter is not None:
            with blaming("gradient_filter, which is first called with no arguments,"):
                made = self.parts["gradient_filter"] = gradient_filter()
            if not callable(made):
                raise InputError(f"your gradient_filter gave {made!r}; return f(model, step)")

    def update(
        self, lr: float, step: int, seed: int, each: Callable[..., Iterable[object]]
    ) -> None:
        """They draw from `seed`, if they draw, so that a resumed run goes on alike."""
        with seeded(seed, self.model.device.type):
            if "gradient_filter" in self.parts:
                with blaming("gradient_filter"):
                    self.parts["gradient_filter"](own_module(self.model), step)
            self.step(lr, each)

    def _step_the_rest(self, lr: float) -> None:
        if (optimizer := self.parts.get("optimizer")) is None:
            return super()._step_the_rest(lr)
        for group, factor in zip(optimizer.param_groups, self._factors, strict=True):
            group["lr"] = lr * factor
        with blaming("optimizer"):
            optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        state, packed = _State(self.named, {}), {}
        for name, part in self.parts.items():
            with blaming(f"{name}'s state"):
                packed[name] = state.of(part)
        text = torch.frombuffer(bytearray(json.dumps(packed).encode()), dtype=torch.uint8)
        return super().tensors() | state.tensors | {f"{_OWN}json": text}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore({k: value for k, value in tensors.items() if not k.startswith(_OWN)})
        if (text := tensors.get(f"{_OWN}json")) is not None:
            for name, packed in json.loads(text.numpy().tobytes()).items():
                with blaming(f"{name}'s state"):
                    _State(self.named, tensors).give(self.parts[name], packed)
