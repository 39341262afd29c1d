"""Kumadaki and Yoshinaga's experiments: their arms, claims, tables and figures."""
