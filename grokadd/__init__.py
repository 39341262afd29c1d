"""Train small transformers on three-digit addition, and measure what they learn."""

import lazy_loader

# The public names are in `__init__.pyi`. They load on first use, so `--help` imports no numerics.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
