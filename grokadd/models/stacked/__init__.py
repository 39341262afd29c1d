"""Several transformers of one shape as one computation, for a GPU."""
