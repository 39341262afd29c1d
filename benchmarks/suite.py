"""`python -m benchmarks.suite FOLDER…`: ship the built-ins' fits of these runs of the suite.

Other shipped fits stay.
"""

import csv
import sys
from pathlib import Path

import smoothrate as sr
from smoothrate._runkit.presentation import write_csv
from smoothrate.estimators.factories import BUILT_IN
from smoothrate.sweeps import suite

if __name__ == "__main__":
    path = Path(suite.__file__).with_name(suite.SHIPPED)
    header, *shipped = csv.reader(path.read_text(encoding="utf-8").splitlines())
    risks = {(problem, name, int(n), int(r)): risk for problem, name, n, r, risk in shipped} | {
        (problem, *key): f"{record['risk']:.6g}"
        for folder in sys.argv[1:]
        for problem, result in sr.load_result(folder).results.items()
        if suite.is_published(problem, result.spec)
        for key, record in result.records.items()
        if key.estimator in BUILT_IN and record["fingerprint"] == f"built-in {key.estimator}"
        if "risk" in record
    }
    rows = [(*key, risk) for key, risk in sorted(risks.items())]
    write_csv(path, header, rows)
