"""Tiny runs of any task, for the tests of modular arithmetic, long numbers and users' code."""

import pytest

import grokadd as ga

HERE = {"device": "cpu", "threads": 1, "progress": False}


class Enough(Exception):
    pass


def interrupt(folder, **settings):
    """Train up to the first evaluation."""

    def stop(row):
        raise Enough

    with pytest.raises(Enough):
        ga.train(folder, on_eval=stop, **settings, **HERE)


def refused(folder, words, **settings):
    with pytest.raises(ga.InputError, match=words):
        ga.train(folder / "refused", **settings, **HERE)
    assert not (folder / "refused").exists()
