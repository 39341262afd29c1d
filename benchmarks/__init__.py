"""Each fast path beside its peers, in one run: `python -m benchmarks`."""
