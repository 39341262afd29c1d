"""The target's kernel beside NumPy and FINUFFT. All three run on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.timing import Setup, race, require_agreement, require_package, row, seconds_of
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.threads import limit_threads, over_ranges
from smoothrate.spaces.fourier import FourierBasis
from smoothrate.spaces.smoothness import (
    Anisotropic,
    Mixed,
    Space,
    kept_blocks,
    ordered_terms,
    truncation_for,
)

POINTS = 10**6
DEFAULT = Mixed.from_offsets([1, 2.5, 4])
DEFAULT_TERMS = 219
_PEER_WORK = 3 * 10**8  # points × terms that NumPy is timed on


class Case:
    """The first terms of a space, with coefficients of equal size, and points to evaluate at."""

    def __init__(self, space: Space, terms: int, points: int = POINTS) -> None:
        blocks = kept_blocks(space, truncation_for(space, terms))
        self.frequencies = ordered_terms(space, blocks)[0][:terms]
        rng = np.random.default_rng(0)
        self.coefficients = rng.standard_normal(terms) / terms**0.5
        self.x = rng.random((points, self.frequencies.shape[1]))
        self.basis = FourierBasis(self.frequencies, np.arange(self.x.shape[1]))
        self.basis.combine(self.coefficients, self.x[:1])  # loads the kernel
        count = self.x.shape[1]
        self.name = f"Fourier, {terms:,} terms, {count} coordinate{'s' * (count > 1)}"

    def ours(self) -> Floats:
        return self.basis.combine(self.coefficients, self.x)[:, 0]


def numpy_peer(case: Case, threads: int) -> Callable[[Floats, int], Floats]:
    """Tabulates harmonics by a running product, skips constant factors, and runs on threads."""
    order = np.argsort(-np.count_nonzero(case.frequencies, axis=1), kind="stable")
    frequencies, reach = case.frequencies[order], np.abs(case.frequencies).max(axis=0)
    weights = case.coefficients[order] * np.sqrt(2) ** np.count_nonzero(frequencies, axis=1)
    first = 1 + 2 * (np.cumsum(reach) - reach)
    rows = (first + np.abs(frequencies) - 1 + reach * (frequencies > 0)) * (frequencies != 0)
    factors = [slot for slot in np.sort(rows, axis=1).T[::-1] if slot.any()]
    factors[1:] = [slot[slot > 0] for slot in factors[1:]]

    def evaluate(x: Floats, chunk: int) -> Floats:
        def piece(start: int, stop: int) -> Floats:
            table = np.ones((1 + 2 * reach.sum(), stop - start))
            turns = np.exp(2j * np.pi * x[start:stop].T)
            for turn, at, count in zip(turns, first, reach, strict=True):
                powers = np.cumprod(np.broadcast_to(turn, (count, len(turn))), axis=0)
                table[at : at + count] = powers.real
                table[at + count : at + 2 * count] = powers.imag
            terms = table.take(factors[0], axis=0)
            for slot in factors[1:]:
                terms[: len(slot)] *= table.take(slot, axis=0)
            return np.einsum("t,tp->p", weights, terms)

        with limit_threads(threads):
            return np.concatenate(over_ranges(piece, len(x), chunk))

    return evaluate


def finufft_peer(case: Case, threads: int) -> Callable[[float], Floats]:
    """A type-2 transform of the same series, written in complex exponentials."""
    import finufft

    r, reach = case.frequencies, np.abs(case.frequencies).max(axis=0)
    modes = np.zeros(2 * reach + 1, complex)
    for signs in itertools.product((1, -1), repeat=len(reach)):
        halves = np.where(r == 0, 0.5, np.where(r > 0, np.array(signs) / 1j, 1) / np.sqrt(2))
        np.add.at(modes, tuple((reach + signs * np.abs(r)).T), case.coefficients * halves.prod(1))
    axes = [np.ascontiguousarray(2 * np.pi * column) for column in case.x.T]
    transform = getattr(finufft, f"nufft{len(reach)}d2")
    return lambda sort: (
        transform(*axes, modes, isign=1, eps=1e-10, nthreads=threads, spread_sort=sort).real
    )


def against_numpy(setup: Setup) -> Iterator[list[str]]:
    wide = Mixed(np.linspace(1, 1.95, 50).reshape(10, 5))
    cases: list[tuple[Space, int]] = [(DEFAULT, 10**3), (DEFAULT, 10**4), (DEFAULT, 10**5)]
    cases += [(Anisotropic.from_offsets([1.2, 1.5, 2]), 10**4)]
    cases += [(Mixed(np.linspace(1, 3, 10).reshape(2, 5)), 10**4), (wide, 10**3), (wide, 10**5)]
    for space, terms in cases:
        case = Case(space, terms)
        peer, part = numpy_peer(case, setup.threads), case.x[: _PEER_WORK // terms]
        chunks = [size for size in (8, 32, 128, 512, 2048) if 10**5 <= size * terms <= 2 * 10**7]
        chunk = min(
            chunks, key=lambda size: seconds_of(partial(peer, part[: len(part) // 4], size))
        )
        ours, theirs = race(setup.rounds, case.ours, partial(peer, part, chunk))
        require_agreement(case.name, np.abs(ours.output[: len(part)] - theirs.output).max(), 1e-10)
        yield row(
            f"{case.name}, {space.kind}", "chunked NumPy", ours, theirs, 20, POINTS / len(part)
        )


def against_finufft(setup: Setup) -> Iterator[list[str]]:
    require_package("finufft")
    box, line = Anisotropic.from_offsets([1.2, 1.5, 2]), Mixed([[1]])
    cases = [(DEFAULT, DEFAULT_TERMS), (box, 10**4), (box, 3 * 10**4)]
    cases += [(Anisotropic([[1.2], [1.5]]), 10**4), (line, 255), (line, 1023)]
    for space, terms in cases:
        case = Case(space, terms)
        peer = finufft_peer(case, setup.threads)
        sort = min((0, 1), key=lambda choice: seconds_of(partial(peer, choice)))
        ours, theirs = race(setup.rounds, case.ours, partial(peer, sort))
        require_agreement(case.name, np.abs(ours.output - theirs.output).max(), 1e-8)
        name = case.name + (", the default target" if space is DEFAULT else f", {space.kind}")
        yield row(name, "FINUFFT", ours, theirs, 1)
