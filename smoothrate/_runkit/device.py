"""Where torch computes."""

from smoothrate._runkit.checks import InputError, check_choice

DEVICES = ("auto", "cpu", "cuda")


def resolve_device(name: str) -> str:
    """Turn "auto" into "cuda" or "cpu", and refuse a GPU that is not there."""
    check_choice("device", name, DEVICES)
    if name == "cpu":
        return name
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if name == "cuda":
        raise InputError("device is 'cuda', but torch sees no GPU; use --device cpu")
    return "cpu"
