"""A user's optimiser, schedule, loss, gradient filter and metrics."""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch.nn import functional

import grokadd as ga
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.runs.trainer import Trainer
from grokadd.tasks.splits import stacked
from grokadd.training.ranks import Ranks

TINY = {"recipe": "modular-fast", "modulus": 11, "width": 8, "steps": 8, "eval_every": 4}
HERE = {"device": "cpu", "threads": 1, "progress": False}

pytestmark = pytest.mark.usefixtures("no_report")


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


class Averaging:
    """Grokfast's filter, with no `state_dict`, and with weights as keys."""

    def __init__(self):
        self.means = defaultdict(float)

    def __call__(self, model, step):
        for p in model.parameters():
            self.means[p] = 0.9 * self.means[p] + 0.1 * p.grad
            p.grad += 2 * self.means[p]


class Windowed(Averaging):
    def __init__(self):
        self.window = deque(maxlen=3)

    def __call__(self, model, step):
        self.window.append(model.head.weight.grad.clone())
        model.head.weight.grad += sum(self.window) + 0.01 * torch.randn_like(self.window[0])

    def state_dict(self):
        return {"window": self.window}

    def load_state_dict(self, state):
        self.window = state["window"]


def closure():
    total = None

    def apply(model, step):
        nonlocal total
        total = model.head.weight.grad + (0 if total is None else total)
        model.head.weight.grad = total.clone()

    return apply


def rmsprop(groups):
    return torch.optim.RMSprop(groups, momentum=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"gradient_filter": Averaging, "optimizer": rmsprop},
        {"gradient_filter": Windowed, "optimizer": "muon"},
        {"gradient_filter": closure, "label_noise": 0.3},
    ],
)
def test_a_run_resumes_exactly_with_their_state(parts, tmp_path):
    def stop(row):
        raise KeyboardInterrupt

    whole = ga.train(tmp_path / "whole", **parts, **TINY, **HERE)
    with pytest.raises(KeyboardInterrupt):
        ga.train(tmp_path / "cut", on_eval=stop, **parts, **TINY, **HERE)
    with pytest.raises(ga.InputError, match="its own"):
        ga.train(tmp_path / "cut", **TINY, **HERE)
    resumed = ga.train(tmp_path / "cut", **parts, **TINY, **HERE)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert ga.load_run(tmp_path / "cut").history == whole.history  # it opens without them
    unfiltered = ga.train(tmp_path / "plain", **parts | {"gradient_filter": None}, **TINY, **HERE)
    assert not torch.equal(weights(unfiltered.model), weights(whole.model))


def test_all_parts_together_follow_a_plain_loop(tmp_path):
    def loss(logits, targets):
        return functional.cross_entropy(logits, targets, label_smoothing=0.2)

    parts = {"optimizer": torch.optim.SGD, "schedule": lambda step, steps: 1 - step / steps}
    parts |= {"loss": loss, "gradient_filter": Averaging, "init_scale": 0.5, "lr": 0.1}
    metrics = {"size": lambda model: weights(model).norm(), "broken": lambda model: np.nan}
    run = ga.train(tmp_path, metrics=metrics, **parts, **TINY, **HERE)

    model, average = new_model(resolve(TINY)), Averaging()
    for weight in (p for p in model.parameters() if p.ndim == 2):
        weight.data *= 0.5
    tokens = torch.from_numpy(run.task.encode(run.problems("train")).tokens).long()
    for step in range(8):
        model.zero_grad()
        loss(model(tokens[:, :3])[:, -1], tokens[:, 3]).backward()
        average(model, step)
        for p in model.parameters():
            p.data -= 0.1 * (1 - step / 8) * (p.grad + 2 * p.data)
    torch.testing.assert_close(weights(run.model), weights(model), rtol=1e-4, atol=1e-6)
    assert run.history[-1]["size"] == pytest.approx(weights(model).norm().item(), rel=1e-4)
    assert (run.history[-1]["broken"], run.settings.optimizer) == (None, "own")
    assert list(run.to_frame()["size"]) == [row["size"] for row in run.history]
    assert list(run.plot().lines[0].get_ydata()) == list(run.to_frame()["train"])


def test_a_warm_up_is_a_linear_rise_of_the_schedule(tmp_path):
    def trained(name, **settings):
        run = ga.train(tmp_path / name, **TINY | {"recipe": "modular"}, **settings, **HERE)
        return weights(ga.load_run(run.folder).model)

    warmed = trained("flag", warmup=4)
    assert torch.equal(warmed, trained("own", schedule=lambda step, _: min(1, (step + 1) / 4)))
    assert not torch.equal(warmed, trained("recipe"))


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_the_fused_engine_gives_another_loss_its_own_logits_and_gradients(recipe):
    plan = resolve({"recipe": recipe, "width": 16, "layers": 2})
    batch, model = plan.task.encode(stacked(plan.problems("test"))[::300]), new_model(plan)
    with open_engine(model, 2) as engine:
        expected = engine.summed_loss(batch, 7, 3)  # with dropout, under the paper's recipe
        found = functional.cross_entropy(*engine.training_logits(batch, 7, 3), reduction="sum")
        assert found.item() == pytest.approx(expected.item(), rel=1e-5)
        mine, theirs = (torch.autograd.grad(each, model.parameters()) for each in (found, expected))
    torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"loss": lambda logits, targets: logits.sum(1)}, r"loss gave a tensor \(36,\)"),
        ({"loss": lambda logits, targets: 1.0}, "loss has no gradient"),
        ({"metrics": {"bad": lambda model: 1 / 0}}, "metric 'bad' raised ZeroDivisionError"),
        ({"metrics": {"loss": lambda model: 1}}, "another name"),
        ({"metrics": [len]}, "give a dict"),
        ({"schedule": lambda step, steps: -1}, "factor of 0 or more"),
        ({"optimizer": lambda groups: None}, "return a torch optimiser"),
        ({"optimizer": "own"}, "muon, adamw"),
        ({"gradient_filter": lambda model, step: None}, "first called with no arguments"),
        ({"gradient_filter": lambda: lambda model, step: model.nothing}, "AttributeError"),
    ],
)
def test_a_bad_part_is_named_and_leaves_the_folder_to_the_mended_one(parts, words, tmp_path):
    with pytest.raises(ga.InputError, match=words):
        ga.train(tmp_path, **parts, **TINY, **HERE)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize("settings", [{"modulus": 97}, {"digits": 20}])
def test_label_noise_changes_its_share_of_answers_and_always_the_same_ones(settings):
    plan = resolve(settings | {"width": 8, "layers": 1, "label_noise": 0.2})
    trainer = Trainer(plan, TorchEngine(new_model(plan)), Ranks(torch.device("cpu")))
    problems = stacked(trainer.splits["train"])[-2000:]
    noisy, true = trainer.labelled(problems).tokens, plan.task.encode(problems).tokens
    width = min(noisy.shape[1], true.shape[1])
    assert (noisy[:, :width] != true[:, :width]).any(axis=1).mean() == pytest.approx(0.2, abs=0.04)
    assert (trainer.labelled(problems[::-1]).tokens == noisy[::-1]).all()


class Subclass(ga.Transformer):
    pass


def test_the_public_transformer_takes_the_runs_recipe(tmp_path):
    built_in = ga.train(tmp_path / "a", **TINY, **HERE)
    subclass = ga.train(tmp_path / "b", model=Subclass, **TINY, **HERE)
    torch.testing.assert_close(weights(subclass.model), weights(built_in.model), rtol=0, atol=1e-3)
    settings = {name: value for name, value in TINY.items() if name != "width"}
    wrapped = ga.train(
        tmp_path / "c", model=lambda t: ga.Transformer(t, width=4), **settings, **HERE
    )
    assert (wrapped.model.config.architecture, wrapped.model.width) == ("bare", 4)
