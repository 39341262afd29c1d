"""`python -m benchmarks.suite FOLDER…`: ship the built-ins' fits of these runs of the suite."""

import sys
from pathlib import Path

import smoothrate as sr
from smoothrate._runkit.presentation import write_csv
from smoothrate.estimators.factories import BUILT_IN
from smoothrate.sweeps import suite

if __name__ == "__main__":
    risks = {
        (problem, *key): f"{record['risk']:.6g}"
        for folder in sys.argv[1:]
        for problem, result in sr.load_result(folder).results.items()
        if suite.is_published(problem, result.spec)
        for key, record in result.records.items()
        if key.estimator in BUILT_IN and record["fingerprint"] == f"built-in {key.estimator}"
    }
    rows = [(*key, risk) for key, risk in sorted(risks.items())]
    header = ("problem", "estimator", "n", "repeat", "risk")
    write_csv(Path(suite.__file__).with_name(suite.SHIPPED), header, rows)
