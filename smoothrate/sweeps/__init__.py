"""A sweep, in the order of its data: settings, spec, fits, records, analysis and report."""
