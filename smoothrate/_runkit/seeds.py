"""Seeds that depend on what a job is, never on when or where it runs."""

import hashlib
import json


def derive_seed(*identity: int | str) -> int:
    """A 63-bit seed, the same in every process and release."""
    parts = [part if isinstance(part, str) else int(part) for part in identity]
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
