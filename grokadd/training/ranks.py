"""The processes of a `torchrun` launch; outside one, a single rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.processes import exit_with_parent

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone evaluates, prints and touches the run folder."""
        return self.rank == 0

    def from_leader(self, action: Callable[[], Value]) -> Value:
        """Run `action` on the leader; every rank gets its value, or its refusal."""
        if self.count == 1:
            return action()
        parcel: list[Any] = [None]
        if self.leads:
            try:
                parcel[0] = action()
            except (InputError, OSError) as refusal:
                parcel[0] = refusal
        distributed.broadcast_object_list(parcel)
        if isinstance(parcel[0], Exception):
            raise parcel[0]
        return parcel[0]

    def add_up(self, values: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.count > 1:
            distributed.all_reduce(values)
        return values

    def share(self, size: int) -> slice:
        """This rank's part of a global batch."""
        return slice(size * self.rank // self.count, size * (self.rank + 1) // self.count)

    def wrap(self, module: nn.Module, some_unused: bool = False) -> nn.Module:
        """DDP fixes the set of trained parameters, so wrap again after freezing one."""
        if self.count == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=some_unused)


@contextmanager
def join_ranks(device: str) -> Iterator[Ranks]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent()  # a killed torchrun cannot stop its ranks, which would keep the lock
    count = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if count == 1:
        yield Ranks(torch.device(device))
        return
    place = torch.device(device)
    if device == "cuda":
        card = int(os.environ["LOCAL_RANK"])
        if card >= torch.cuda.device_count():
            raise InputError(f"local rank {card} has no GPU of its own; lower --nproc-per-node")
        torch.cuda.set_device(place := torch.device("cuda", card))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield Ranks(place, distributed.get_rank(), count)
    finally:
        distributed.destroy_process_group()
