"""One run: its plan, its training, its folder and its report."""
