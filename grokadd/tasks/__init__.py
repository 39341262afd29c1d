"""Arithmetic problems, and the tokens that spell them."""
