"""Try the GPU path within eight minutes, and write what happened to one small file."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import run_command

_ROOT = Path(__file__).resolve().parent.parent
_KEPT_CHARACTERS = 6000  # of the end of each stage's output
_GROUPS = ("graphs", "stack", "step", "scoring")
# Test accuracy in float32 is 99.9%; far less means that bfloat16 or the GPU path is at fault.
_DEFAULT_RUN = """
import sys, grokadd, torch
run = grokadd.train(sys.argv[1], device="cuda", progress=False)
accuracy = run.result["test"]["accuracy"]
print(f"test accuracy {accuracy:.3%} after {run.result['wall_seconds']:.0f} s")
print("bfloat16:", torch.cuda.is_bf16_supported(including_emulation=False))
sys.exit(accuracy < 0.99)
"""


@dataclass(frozen=True)
class Flags:
    """Run the agreement tests, the default run and the benchmarks on a GPU."""

    out: Path = Path("runs/gpu-check.md")
    """The file to write."""


def run_stage(title: str, limit: float, *arguments: str) -> tuple[bool, str]:
    """Run Python for at most `limit` seconds. Returns whether it passed, and its section."""
    start = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-u", *arguments],
            cwd=_ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=limit,
        )
        verdict, output = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as late:
        verdict, output = "ran out of time", late.stdout or b""
    text = output.decode(errors="replace")[-_KEPT_CHARACTERS:].strip()
    heading = f"{title}: {verdict} ({time.monotonic() - start:.0f} s)"
    print(heading, file=sys.stderr)
    return verdict == "passed", f"## {heading}\n\n```\n{text}\n```\n"


def main(flags: Flags) -> None:
    if not torch.cuda.is_available():
        raise InputError("torch sees no GPU; run this where it sees one")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    sections = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n"]
    with TemporaryDirectory() as scratch:
        stages = [  # their limits add up to 450 s
            ("Agreement tests", 180, ["-m", "pytest", "-q", "--tb=line", "-k", "cuda or gpu"]),
            ("The default run", 90, ["-c", _DEFAULT_RUN, scratch]),
            ("Benchmarks", 180, ["-m", "benchmarks", "--device", "cuda", "--only", *_GROUPS]),
        ]
        all_passed = True
        for title, limit, arguments in stages:
            passed, section = run_stage(title, limit, *arguments)
            all_passed &= passed
            sections.append(section)
            flags.out.write_text("\n".join(sections), encoding="utf-8")
    print(f"Report: {flags.out}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    run_command("benchmarks.gpu_check", Flags, main)
