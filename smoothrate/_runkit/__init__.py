"""Plumbing that both packages share: run folders, commands, workers, threads, compilation.

Private. It imports no mathematics, and it is all that `grokadd` takes from `smoothrate`.
"""
