import hashlib

import numpy as np
import pytest
import torch

import grokadd as ga
from grokadd.models.engines import TorchEngine
from grokadd.models.transformer import build_model
from grokadd.runs.plan import resolve
from grokadd.runs.recipes import FAST
from grokadd.runs.trainer import Trainer
from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.questions import parse_question
from grokadd.tasks.settings import CELLS, SPLITS
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import GAP
from grokadd.tasks.tokens import BOS, EOS, EQUALS, OPERATOR, PAD, decode_number, encode_numbers
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import ShuffledEpochs, WeightedCells, make_sampler


def ids_of(split, **settings):
    return stacked(resolve(settings).problems(split)) @ [1000, 1]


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


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["l2r", "r2l"])
def test_every_sum_difference_and_product_survives_the_round_trip(direction):
    numbers = np.union1d(range(-999, 1999), np.outer(range(1000), range(1000)))
    rows = encode_numbers(numbers, direction)
    spelled = np.zeros(len(rows), np.int64)
    for pieces in rows[:, 1:].T:
        spelled = np.where(
            pieces == GAP, spelled, spelled * np.where(pieces < 10, 10, 100) + pieces
        )
    assert (np.where(rows[:, 0] == OPERATOR, -spelled, spelled) == numbers).all()
    some = np.r_[numbers[:3000], numbers[3000::50], 10**17 + 5, 10**18 - 1]
    for number, row in zip(some.tolist(), encode_numbers(some, direction), strict=True):
        tokens = ga.encode_number(number, direction)
        assert (row[row != GAP].tolist(), decode_number(tokens, signed=True)) == (tokens, number)


@pytest.mark.parametrize(
    ("task", "result"),
    [
        (ThreeDigits(), int.__add__),
        (ThreeDigits("sub", "r2l"), int.__sub__),
        (ThreeDigits("mul"), int.__mul__),
    ],
)
def test_sequences(task, result):
    random = np.random.default_rng(0).integers(1000, size=(300, 2))
    problems = np.array([(0, 0), (999, 999), (5, 999), *random])
    found = task.encode(problems)
    for index, (a, b) in enumerate(problems.tolist()):
        a, b, c = (ga.encode_number(number, task.direction) for number in (a, b, result(a, b)))
        expected, row = [BOS, *a, OPERATOR, *b, EQUALS, *c, EOS], found.tokens[index].tolist()
        assert row == expected + [PAD] * (len(row) - len(expected))
        assert found[index : index + 1].targets().tolist() == [*c, EOS]


def test_splits_partition_every_cell():
    assert (np.sort(np.concatenate([*map(ids_of, SPLITS)])) == np.arange(10**6)).all()
    task = ThreeDigits()
    for cell, size in zip(CELLS, np.outer([10, 90, 900], [10, 90, 900]).flat, strict=True):
        parts = [task.problems(split, cell, 0) for split in SPLITS]
        assert [10 * len(part) for part in parts] == [8 * size, size, size]
        assert task.training_size(cell, 0) == len(parts[0])
        for end in (np.min, np.max):
            a, b = end(np.concatenate(parts), axis=0)
            assert f"{len(str(a))}d+{len(str(b))}d" == cell
    assert 0.08 < np.isin(ids_of("test", split_seed=1), ids_of("test")).mean() < 0.12


def test_the_split_of_stored_runs_never_changes():
    digest = hashlib.sha256(ids_of("test").astype("<i8").tobytes()).hexdigest()
    assert digest[:16] == "4789547f8d45ce8f"


def test_fractions_nest_and_keep_the_test_set():
    small, large = (ids_of("train", train_fraction=fraction) for fraction in (0.01, 0.5))
    assert len(large) == 400_000
    assert np.isin(small, large).all()
    assert (ids_of("test", train_fraction=0.01) == ids_of("test")).all()


def test_an_epoch_holds_each_problem_once():
    sampler = ShuffledEpochs(np.arange(10)[:, None], batch=4, seed=0)
    batches = [sampler.batch(step) for step in range(5)]
    assert np.bincount(np.concatenate(batches)[:, 0]).tolist() == [2] * 10
    assert (ShuffledEpochs(np.arange(10)[:, None], 4, 0).batch(3) == batches[3]).all()


@pytest.mark.slow
def test_weighted_batches_follow_their_weights_within_the_training_split():
    weights = dict(zip(CELLS, range(1, 10), strict=True))
    sampler = WeightedCells(resolve({}).problems("train"), weights, batch=254, sharing=4, seed=0)
    drawn = np.concatenate([sampler.batch(step) for step in range(400)])
    assert len(drawn) == 400 * 254
    assert np.isin(drawn @ [1000, 1], ids_of("train")).all()
    shares = np.bincount(np.digitize(drawn, [10, 100]) @ [3, 1]) / len(drawn)
    np.testing.assert_allclose(shares, np.arange(1, 10) / 45, atol=0.007)


@pytest.mark.slow
@pytest.mark.parametrize("origin", [0, 100])
def test_late_weights_begin_at_their_share_of_the_whole_run(origin):
    early, late = (9, *[1] * 8), (*[1] * 8, 9)
    base = FAST | {"cell_weights": early, "late_cell_weights": late, "late_share": 0.7, "group": 1}
    plan = resolve({"steps": 1000, "batch": 4000}, base)
    sampler = make_sampler(plan.task, plan.data, plan.training, 0, origin)
    for step, weights in ((299, early), (300, late)):
        shares = np.bincount(np.digitize(sampler.batch(step - origin), [10, 100]) @ [3, 1]) / 4000
        np.testing.assert_allclose(shares, np.r_[weights] / 17, atol=0.03)


@pytest.mark.slow
def test_the_end_token_is_scored_in_turns_and_the_answer_always():
    plan = resolve({"batch": 8, "width": 8, "layers": 1}, FAST | {"end_every": 4})
    trainer = Trainer(plan, TorchEngine(build_model(plan.model)), Ranks(torch.device("cpu")))
    ends = []
    for step in trainer.next_steps(4):
        batch = step.batch
        end_at = (batch.tokens == plan.task.end_token).argmax(axis=1)
        assert set(end_at - batch.stop) == {0, 1}
        ends.append(batch.stop == end_at)
    assert np.sum(ends, axis=0).tolist() == [1] * 8


@pytest.mark.parametrize("text", ["123+45", " 123 + 45 = ", "１２３＋４５＝", "123+045=?"])
def test_problems_as_people_type_them(text):
    assert parse_question(text, "add") == (123, 45, None)


@pytest.mark.parametrize(
    ("text", "words"), [("1000+1", "1000"), ("-1+2", "-1"), ("3*4", "trained on"), ("1+", "like")]
)
def test_bad_problems(text, words):
    with pytest.raises(ValueError, match=words):
        parse_question(text, "add")
