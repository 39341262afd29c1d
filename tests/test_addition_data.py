import hashlib

import numpy as np
import pytest

import grokadd as ga
from grokadd.tasks.names import CELLS
from grokadd.tasks.problems import Task, cell_index, split_problems
from grokadd.tasks.questions import parse_question
from grokadd.tasks.tokens import BOS, EOS, EQUALS, OPERATOR, PAD, decode_number
from grokadd.training.sampling import ShuffledEpochs, WeightedCells

SPLITS = split_problems(0)


@pytest.mark.parametrize(
    ("number", "l2r", "r2l"),
    [
        (0, [0], [0]),
        (100, [10, 0], [10, 0]),
        (105, [10, 5], [10, 5]),
        (123, [12, 3], [1, 23]),
        (1005, [10, 0, 5], [10, 0, 5]),
        (1050, [10, 50], [10, 50]),
        (1105, [11, 0, 5], [1, 10, 5]),
    ],
)
def test_cutting(number, l2r, r2l):
    assert (ga.encode_number(number, "l2r"), ga.encode_number(number, "r2l")) == (l2r, r2l)


@pytest.mark.parametrize("direction", ["l2r", "r2l"])
def test_every_sum_difference_and_product_survives_the_round_trip(direction):
    products = np.unique(np.outer(range(1000), range(1000))).tolist()
    for number in [*range(-999, 1999), *products]:
        assert decode_number(ga.encode_number(number, direction), signed=True) == number


@pytest.mark.parametrize(
    ("task", "result"),
    [(Task(), int.__add__), (Task("sub", "r2l"), int.__sub__), (Task("mul"), int.__mul__)],
)
def test_sequences(task, result):
    for problem in [
        0,
        999_999,
        5_999,
        *np.random.default_rng(0).integers(10**6, size=300).tolist(),
    ]:
        a, b = divmod(problem, 1000)
        a, b, c = (ga.encode_number(number, task.direction) for number in (a, b, result(a, b)))
        expected, row = [BOS, *a, OPERATOR, *b, EQUALS, *c, EOS], task.sequences()[problem].tolist()
        assert row == expected + [PAD] * (len(row) - len(expected))


def test_splits_partition_every_cell():
    assert (np.sort(np.concatenate(list(SPLITS.values()))) == np.arange(10**6)).all()
    sizes = np.outer([10, 90, 900], [10, 90, 900]).ravel()
    for name, tenths in (("train", 8), ("validation", 1), ("test", 1)):
        assert (np.bincount(cell_index(SPLITS[name])) * 10 == tenths * sizes).all()
    assert [CELLS[c] for c in cell_index(np.array([9_010, 100_099]))] == ["1d+2d", "3d+2d"]
    assert 0.08 < np.isin(split_problems(1)["test"], SPLITS["test"]).mean() < 0.12


def test_the_split_of_stored_runs_never_changes():
    digest = hashlib.sha256(SPLITS["test"].astype("<i8").tobytes()).hexdigest()
    assert digest[:16] == "4789547f8d45ce8f"


def test_fractions_nest_and_keep_the_test_set():
    small, large = split_problems(0, 0.01), split_problems(0, 0.5)
    assert len(large["train"]) == 400_000
    assert np.isin(small["train"], large["train"]).all()
    assert (small["test"] == SPLITS["test"]).all()


def test_an_epoch_holds_each_problem_once():
    sampler = ShuffledEpochs(np.arange(10), batch=4, seed=0)
    batches = [sampler.batch(step) for step in range(5)]
    assert np.bincount(np.concatenate(batches)).tolist() == [2] * 10
    assert (ShuffledEpochs(np.arange(10), 4, 0).batch(3) == batches[3]).all()


def test_weighted_batches_follow_their_weights_within_the_training_split():
    sampler = WeightedCells(SPLITS["train"], tuple(range(1, 10)), batch=254, group=4, seed=0)
    drawn = np.concatenate([sampler.batch(step) for step in range(400)])
    assert len(drawn) == 400 * 254
    assert np.isin(drawn, SPLITS["train"]).all()
    shares = np.bincount(cell_index(drawn)) / len(drawn)
    np.testing.assert_allclose(shares, np.arange(1, 10) / 45, atol=0.007)


@pytest.mark.parametrize("text", ["123+45", " 123 + 45 = ", "１２３＋４５＝", "123+045=?"])
def test_problems_as_people_type_them(text):
    assert parse_question(text, "add") == (123, 45, None)


@pytest.mark.parametrize(
    ("text", "words"), [("1000+1", "1000"), ("-1+2", "-1"), ("3*4", "trained on"), ("1+", "like")]
)
def test_bad_problems(text, words):
    with pytest.raises(ValueError, match=words):
        parse_question(text, "add")
