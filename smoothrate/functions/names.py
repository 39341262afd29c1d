"""Names of the built-in choices. Free of numerics, so that `--help` can import it."""

IMPORTANCES = ("level", "content", "neighbours", "smooth")
