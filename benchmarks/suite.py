"""`python -m benchmarks.suite FOLDER…`: ship the built-ins' fits of these runs of the suite.

Other shipped fits stay. A built-in with other options than its defaults is left out.
"""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import smoothrate as sr
from smoothrate._runkit.presentation import write_csv
from smoothrate.estimators.factories import BUILT_IN, all_options
from smoothrate.sweeps import suite

Risks = dict[tuple[str, str, int, int], str]  # by problem, estimator, n and repeat


def default_fits(folder: str | Path) -> Risks:
    """A failed fit stops it, since an older risk would go on standing in its place."""
    risks = Risks()
    for problem, result in sr.load_result(folder).results.items():
        if not suite.is_published(problem, result.spec):
            continue
        defaults = {
            name
            for name in result.spec.estimators
            if name in BUILT_IN
            and all_options(name, result.spec.options_of(name)) == all_options(name, {})
        }
        for key, record in result.records.items():
            name = key.estimator
            if name not in defaults or record["fingerprint"] != f"built-in {name}":
                continue
            if "risk" not in record:
                sys.exit(f"{name} failed on {problem} at n = {key.n}, so nothing was shipped")
            risks[problem, *key] = f"{record['risk']:.6g}"
    return risks


def ship(folders: Iterable[str | Path], path: Path) -> None:
    header, *shipped = csv.reader(path.read_text(encoding="utf-8").splitlines())
    risks = {(problem, name, int(n), int(r)): risk for problem, name, n, r, risk in shipped}
    for folder in folders:
        risks |= default_fits(folder)
    write_csv(path, header, [(*key, risk) for key, risk in sorted(risks.items())])


if __name__ == "__main__":
    ship(sys.argv[1:], Path(suite.__file__).with_name(suite.SHIPPED))
