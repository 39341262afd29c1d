"""Try the GPU path within eight minutes, and write what happened to one small file.

It imports only the standard library, so that it can report on a machine that lacks something.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / ".gpu-bundle"  # `make gpu-bundle` fills it
REPORT = "gpu-check.md"
_KEPT_CHARACTERS = 6000  # of the end of each stage's output
_BENCHMARK_SECONDS = {"graphs": 40, "stack": 50, "launches": 25, "step": 40, "scoring": 50}

_MACHINE = """
import importlib, sys, torch
print("Python", sys.version.split()[0])
for name in "torch numpy scipy numba matplotlib safetensors pytest tyro loky chardet".split():
    print(name, getattr(importlib.import_module(name), "__version__", ""))
if sys.argv[1] == "cuda":
    print(torch.cuda.get_device_name(), "with CUDA", torch.version.cuda)
"""
# Test accuracy in float32 is 99.9%; far less means that bfloat16 or the GPU path is at fault.
_DEFAULT_RUN = """
import sys, grokadd
run = grokadd.train(sys.argv[2], device=sys.argv[1], progress=False)
accuracy = run.result["test"]["accuracy"]
print(f"test accuracy {accuracy:.3%} after {run.result['wall_seconds']:.0f} s")
sys.exit(accuracy < 0.99)
"""


class Stage(NamedTuple):
    title: str
    seconds: float
    arguments: list[str]  # of Python


def stages(device: str, scratch: str) -> list[Stage]:
    tests = ["-m", "pytest", "-q", "--tb=line", "-m", "gpu", "--continue-on-collection-errors"]
    tests += ["--no-stand-in"] if device == "cuda" else []
    if device == "cuda" and find_spec("xdist"):  # most of their time goes into compiling kernels
        tests += ["-n", "auto", "--maxprocesses", "8"]
    benchmark = ["-m", "benchmarks", "--device", device, "--rounds", "1", "--only"]
    suite = ["-m", "smoothrate.rate_experiment", "--preset", "suite-quick"]
    return [
        Stage("The machine", 30, ["-c", _MACHINE, device]),
        Stage("Agreement tests", 130, tests),
        Stage("The default run", 60, ["-c", _DEFAULT_RUN, device, f"{scratch}/run"]),
        *(
            Stage(f"The benchmark `{group}`", seconds, [*benchmark, group])
            for group, seconds in _BENCHMARK_SECONDS.items()
        ),
        Stage("The quick suite", 50, [*suite, "--device", device, "--out", f"{scratch}/suite"]),
    ]


def run_stage(stage: Stage) -> tuple[bool, str]:
    """Whether it passed, and its section of the report."""
    paths = [str(ROOT), str(BUNDLE), *filter(None, [os.environ.get("PYTHONPATH")])]
    start = time.monotonic()
    # A pipe would be held open by the workers of a stage that ran out of time.
    with TemporaryFile() as output:
        try:
            failed = subprocess.call(
                [sys.executable, "-u", *stage.arguments],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=stage.seconds,
            )
            verdict = "failed" if failed else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        output.seek(0)
        text = output.read().decode(errors="replace")[-_KEPT_CHARACTERS:].strip()
    heading = f"{stage.title}: {verdict} ({time.monotonic() - start:.0f} s)"
    print(heading, file=sys.stderr)
    return verdict == "passed", f"## {heading}\n\n```\n{text}\n```\n"


def check(chosen: list[Stage], report: Path) -> bool:
    """Run every stage, whatever became of the ones before. Returns whether all passed."""
    report.parent.mkdir(parents=True, exist_ok=True)
    sections, all_passed = ["# The GPU check\n"], True
    deadline = time.monotonic()
    for stage in chosen:
        deadline += stage.seconds  # so a stage also gets the time that earlier ones left over
        passed, section = run_stage(stage._replace(seconds=deadline - time.monotonic()))
        all_passed &= passed
        sections.append(section)
        report.write_text("\n".join(sections), encoding="utf-8")
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Run the agreement tests, the default run and the benchmarks on a GPU.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--out", type=Path, default=Path("runs"), help=f"the folder of {REPORT}")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the check"
    )
    flags = parser.parse_args()
    with TemporaryDirectory() as scratch:
        all_passed = check(stages(flags.device, scratch), flags.out / REPORT)
    print(f"Report: {flags.out / REPORT}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
