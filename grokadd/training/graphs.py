"""Replay a step as a CUDA graph, which launches its hundreds of small operations at once."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_log = logging.getLogger(__name__)
CHECKED_STEPS = 3
_TOLERANCE = 0.1  # of a tensor's change; a GPU sums in no fixed order, and Muon magnifies that

Work = Callable[[], object]
Capture = Callable[[Work], Work]


def capture_cuda_graph(step: Work) -> Work:
    """The step must keep all its inputs and outputs in tensors that outlive it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # libraries set themselves up for a stream on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def checked_replay(
    step: Work, capture: Capture, state: Sequence[Tensor], rehearse: Callable[[Work], object]
) -> Work:
    """A replay of `step` if it does what `step` does, and else `step` itself.

    Arguments:
        step: Reads and writes fixed tensors.
        capture: Records a step. It may run it.
        state: All that a step changes. It is left as it was.
        rehearse: Takes a few steps, on different inputs, by the function that it is given.
    """
    start = [tensor.clone() for tensor in state]

    def changes(work: Work) -> list[Tensor]:
        try:
            rehearse(work)
            return [
                (now - then).nan_to_num(0, 0, 0) for now, then in zip(state, start, strict=True)
            ]
        finally:
            torch._foreach_copy_(list(state), start)

    expected = changes(step)
    try:
        replay = capture(step)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        _log.warning("note: training without a CUDA graph, whose capture failed: %s", reason)
        return step
    finally:
        torch._foreach_copy_(list(state), start)
    pairs = zip(changes(replay), expected, strict=True)
    if any((found - wanted).norm() > _TOLERANCE * wanted.norm() for found, wanted in pairs):
        _log.warning("note: training without a CUDA graph, whose steps differ from eager ones")
        return step
    return replay
