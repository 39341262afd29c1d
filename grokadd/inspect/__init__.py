"""What a model computes: attention, ablations, probes and patching."""
