"""No score counts what an ancestor trained on, and only runs of one experiment count as seeds."""

import json
import os
import shutil

import numpy as np
import pytest
from arithmetic_runs import HERE, interrupt, refused
from own_code import Larger, Recurrent
from support import FIXTURES, call

import grokadd as ga
from grokadd.runs.plan import resolve
from grokadd.runs.report import summary
from grokadd.runs.start import ORIGIN, with_ancestors
from grokadd.runs.user_code import user_code
from grokadd.tasks.splits import among, stacked

pytestmark = pytest.mark.usefixtures("no_report")

BRIEF = {"steps": 2, "eval_every": 2}
M80 = {"recipe": "modular-fast", "modulus": 31, "pair_fraction": 0.8, "width": 12, **BRIEF}
ON_CPU = ["--device", "cpu", "--threads", 1, "--steps", 2]


def pairs(run, split):
    return set(map(tuple, run.problems(split).tolist()))


@pytest.fixture
def m80(tmp_path):
    return ga.train(tmp_path / "m80", **M80, **HERE)


def asked_about_training(run, problems, capsys):
    assert call("grokadd.ask", run.folder, *(f"{a}+{b}=0" for a, b in problems)) == 0
    return capsys.readouterr().err.splitlines()[-1]


def without_origin(run):
    """As a folder that kept no record of what it started from."""
    (run.folder / ORIGIN).unlink()
    result = json.loads((run.folder / "result.json").read_text())
    del result["start"]
    (run.folder / "result.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_no_way_of_starting_from_a_run_scores_what_it_trained_on(m80, tmp_path):
    other = ga.train(tmp_path / "other", **M80, split_seed=1, **HERE)
    source, elsewhere = {"from_run": m80.folder, **BRIEF}, M80 | {"split_seed": 1}
    starts = [
        (source, 97),
        (source | {"split_seed": 1}, 17),
        (source | {"pair_fraction": 0.3}, 97),  # validation takes half of the 193 that are left
        (source | {"config": other.folder / "config.json"}, 17),
        (elsewhere | {"embedding": m80.folder}, 17),
        (elsewhere | {"embedding": m80.folder / "model.safetensors"}, 17),
    ]
    for index, (settings, left) in enumerate(starts):
        run = ga.train(tmp_path / str(index), **settings, **HERE)
        trained = pairs(m80, "train") | pairs(run, "train")
        assert not trained & (pairs(run, "test") | pairs(run, "validation"))
        assert not pairs(run, "test") & pairs(run, "validation")
        test = run.result["test"]
        assert test["total"] == run.history[-1]["test"]["cells"]["all"]["total"] == left
        unmirrored = sum((b, a) not in trained for a, b in pairs(run, "test"))
        assert test["unmirrored"]["total"] == unmirrored


@pytest.mark.slow
def test_ancestors_are_remembered_after_their_folders_are_gone(m80, tmp_path, capsys):
    small = {"pair_fraction": 0.1, **BRIEF}
    child = ga.train(tmp_path / "child", from_run=m80.folder, split_seed=1, **small, **HERE)
    shutil.rmtree(m80.folder)
    settings = {"from_run": child.folder, "split_seed": 2, "steps": 4, "eval_every": 2}
    interrupt(tmp_path / "last", **settings)
    shutil.rmtree(child.folder)
    ga.train(tmp_path / "last", **settings, **HERE)
    last = ga.load_run(tmp_path / "last")
    earlier = pairs(m80, "train") | pairs(child, "train")
    whole = set(map(tuple, last.task.problems("test", "all", 2).tolist()))
    assert pairs(last, "test") == whole - earlier
    assert last.result["test"]["total"] == len(whole - earlier)
    seen = len(whole & earlier)
    assert f"{seen} of the test split's {len(whole)} problems" in summary(last)
    assert asked_about_training(last, whole, capsys).startswith(f"{seen} of the {len(whole)} were")


def test_a_stored_run_keeps_its_ancestors():
    run = ga.load_run(FIXTURES / "descendant")
    first = resolve({"modulus": 11})
    assert not among(run.problems("test"), stacked(first.problems("train"))).any()
    assert len(run.problems("test")) == run.result["test"]["total"] > 0
    assert run.plan.start == run.result["start"] is not None


def test_three_digits_are_not_scored_on_what_a_shorter_run_could_draw():
    source = ga.load_run(FIXTURES / "tasks/digits")
    seed, task = source.settings.split_seed, source.task
    rng = np.random.default_rng(0)
    drawn = np.concatenate([task.draw(cell, 3000, seed, rng) for cell in source.settings.cells])
    plain = resolve({"digits": 3, "tokens": "digit", "answer": "steps"})
    plan = with_ancestors(resolve({**vars(plain.settings), "from_run": str(source.folder)}))
    assert among(stacked(plain.problems("test")), drawn).any()
    for split in ("validation", "test"):
        assert not among(stacked(plan.problems(split)), drawn).any()
    assert (plan.problems("test")["3d+3d"] == plain.problems("test")["3d+3d"]).all()
    longer = with_ancestors(resolve({**vars(source.settings), "from_run": str(source.folder)}))
    assert (stacked(longer.problems("test")) == source.problems("test")).all()


class Shifted(Larger):
    def problems(self, split, group, seed):
        return super().problems(split, group, seed + 27 * 6)


class Drawn(Larger):
    drawn = True

    def draw(self, group, size, seed, rng):
        return rng.choice(self.problems("train", group, seed), size)


@pytest.mark.slow
def test_an_own_task_is_remembered_without_its_code(tmp_path):
    own = {"model": Recurrent, "batch": 8, **BRIEF}
    first = ga.train(tmp_path / "first", task=Larger(), **own, **HERE)
    following = {"task": Shifted(), "from_run": first.folder, **own}
    second = ga.train(tmp_path / "second", **following, **HERE)
    assert pairs(second, "test") | pairs(second, "validation") == {
        pair for split in ("validation", "test") for pair in pairs(first, split)
    } - pairs(second, "train")
    refused(tmp_path, "no problem is left", **following | {"split_seed": 27 * 20})

    without_origin(first)
    refused(tmp_path, "run its command again", **following)
    ga.train(first.folder, task=Larger(), **own, **HERE)
    assert pairs(ga.train(tmp_path / "third", **following, **HERE), "test") == pairs(second, "test")

    drawn = ga.train(tmp_path / "drawn", task=Drawn(), **own, **HERE)
    following |= {"task": Drawn(), "from_run": drawn.folder}
    assert ga.train(tmp_path / "again", **following, **HERE).result["test"]["total"] == 8
    refused(tmp_path, "that task and its split_seed", **following, split_seed=1)


@pytest.mark.slow
def test_a_folder_without_the_record_is_followed_through_its_settings(m80, tmp_path, capsys):
    child = ga.train(tmp_path / "child", from_run=m80.folder, pair_fraction=0.1, **BRIEF, **HERE)
    without_origin(m80)
    without_origin(child)
    last = ga.train(tmp_path / "last", from_run=child.folder, **BRIEF, **HERE)
    assert not pairs(last, "test") & pairs(m80, "train")
    shutil.rmtree(m80.folder)
    refused(tmp_path, "m80, which is gone", from_run=child.folder)
    some = child.problems("train")[:3]
    assert asked_about_training(child, some, capsys).startswith("at least 3 of the 3")


def test_the_seed_matters_unless_weights_batches_and_dropout_are_all_fixed():
    def fixed(task):
        model = Recurrent(task)
        model.drop.p = 0
        return model

    def depends(model=None, **settings):
        start = {"recipe": "modular", "modulus": 10, "from_run": "earlier"}
        return resolve(start | settings, user=user_code(None, model)).depends_on_seed

    assert not any([depends(), depends(batch=60), depends(fixed)])
    assert all([depends(from_run=None), depends(batch=20), depends(dropout=0.1)])
    assert all([depends(embedding="helix"), depends(Recurrent), depends(fixed, from_run=None)])


@pytest.mark.slow
def test_seeds_are_refused_if_identical_or_from_another_source(m80, tmp_path, capsys):
    def seeds(out, *flags):
        code = call("grokadd.run", "--out", tmp_path / out, *ON_CPU, *flags)
        return code, capsys.readouterr().err

    code, error = seeds("same", "--from", m80.folder, "--seeds", 0, 1)
    assert (code, "the same run" in error, (tmp_path / "same").exists()) == (2, True, False)

    matrix, rng = tmp_path / "m.npy", np.random.default_rng(0)
    np.save(matrix, rng.standard_normal((31, 12)))
    starts = {
        "weights": ["--from", m80.folder, "--batch", 16],
        "matrix": ["--config", m80.folder / "config.json", "--embedding", matrix],
    }
    for out, flags in starts.items():
        assert seeds(out, *flags, "--seeds", 0)[0] == seeds(out, *flags, "--seeds", 0, 1)[0] == 0
    runs = [ga.load_run(tmp_path / out / f"seed-{seed}") for out in starts for seed in (0, 1)]
    digests = [run.result["start"] for run in runs]
    assert digests[0] == digests[1] != digests[2] == digests[3] != m80.result["start"] is None

    np.save(matrix, rng.standard_normal((31, 12)))
    shutil.rmtree(m80.folder)
    ga.train(m80.folder, **M80, lr=0.1, **HERE)
    starts["matrix"] += ["--lr", m80.settings.lr]
    for out, flags in starts.items():
        assert seeds(out, *flags, "--seeds", 0, 1)[0] == 0
        code, error = seeds(out, *flags, "--seeds", 2)
        assert (code, "has changed since" in error) == (2, True)
    for run in runs[2:]:
        without_origin(run)
    os.utime(matrix, (2**32, 2**32))
    assert "has changed since" in seeds("matrix", *starts["matrix"], "--seeds", 2)[1]
