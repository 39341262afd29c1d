"""`from_torch` and `from_sklearn` take modules and pipelines as people write them."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from torch import nn
from torch.nn.utils import prune

import smoothrate as sr
from smoothrate._runkit.seeds import seeded

RNG = np.random.default_rng(0)
X = RNG.random((128, 1, 3))
Y = 3 * X[..., 1] - 1
TASK = sr.Task(n=128, seed=0, device="cpu", radius=0, channels=3, outputs=1)


class Net(nn.Module):
    """`function(self, rows)` is its forward pass, and `parts` are its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x.flatten(1))


def line(layer=None):
    return nn.Sequential(nn.Flatten(), layer or nn.Linear(3, 1))


def closed():
    layer = nn.Linear(3, 1)
    return Net(lambda net, x: layer(x) + net.offset, offset=nn.Parameter(torch.zeros(1)))


def fitted(make, x=X, y=Y, **options):
    options = {"lr": 0.1, "weight_decay": 0, "steps": 100} | options
    with seeded(0):
        estimator = sr.from_torch(lambda task: make(), **options)(TASK)
        estimator.fit(x, y)
    return estimator


def relative_error(estimator, x=X, y=Y):
    return np.mean((estimator.predict(x) - y) ** 2) / y.var()


MODULES = {
    "list": lambda: Net(
        lambda net, x: net.layers[1](net.layers[0](x)), layers=[nn.Linear(3, 1), nn.Dropout(0.05)]
    ),
    "dict of weights": lambda: Net(
        lambda net, x: x @ net.table["w"], table={"w": nn.Parameter(torch.zeros(3))}
    ),
    "closure": closed,
    "lazy": lambda: line(nn.LazyLinear(1)),
    "idle and lazy": lambda: Net(lambda net, x: net.f(x), f=nn.Linear(3, 1), g=nn.LazyLinear(1)),
    "weight norm": lambda: line(nn.utils.weight_norm(nn.Linear(3, 1))),
    "pruned": lambda: line(prune.custom_from_mask(nn.Linear(3, 1), "weight", torch.eye(3)[1:2])),
    "batch norm": lambda: line(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))),
    "lock": lambda: Net(lambda net, x: net.f(x).squeeze(), f=nn.Linear(3, 1), no=threading.Lock()),
    "double": lambda: line().double(),
    "complex": lambda: Net(
        lambda net, x: (x * net.w).sum(1).real, w=nn.Parameter(torch.zeros(3, dtype=torch.cfloat))
    ),
    "scripted": lambda: torch.jit.script(line()),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_is_trained_however_it_holds_its_weights(kind):
    estimator = fitted(MODULES[kind], lr=[1e-9, 0.1])
    assert relative_error(estimator) < 0.01
    np.testing.assert_array_equal(estimator.predict(X), estimator.predict(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["idle and lazy", "batch norm", "double", "complex", "closure"])
def test_the_general_trainer_takes_such_modules_too(kind):
    estimator = fitted(MODULES[kind], lr=None, weight_decay=None, steps=None)
    assert "lr" not in estimator.details
    assert relative_error(estimator) < 0.01


def test_an_edit_of_the_input_in_place_changes_nothing():
    usual, in_place = (
        fitted(lambda f=f: Net(f, f=nn.Linear(3, 1)))
        for f in (lambda net, x: net.f(x - 0.5), lambda net, x: net.f(x.sub_(0.5)))
    )
    assert usual.history == in_place.history
    np.testing.assert_array_equal(usual.predict(X), in_place.predict(X))


@pytest.mark.parametrize("whole", [True, False])
def test_each_fit_starts_from_a_shared_module_and_leaves_it_alone(whole):
    shared = line(prune.identity(nn.Linear(3, 1), "weight"))
    before, make = shared[1].bias.item(), lambda: shared if whole else nn.Sequential(shared)
    first, second = (fitted(make, steps=10) for _ in range(2))
    np.testing.assert_array_equal(first.predict(X), second.predict(X))
    assert shared[1].bias.item() == before


def test_a_shared_layer_that_cannot_be_copied_is_refused():
    shared = closed()
    fitted(lambda: shared, steps=1)
    with pytest.raises(sr.InputError, match="reuses a layer"):
        fitted(lambda: shared, steps=1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Net(lambda net, x: nn.Linear(3, 1)(x)), "unregistered parameters"),
        (lambda: Net(lambda n, x: x @ n.w, w=torch.ones(3, requires_grad=True)), "unregistered"),
        (lambda: line().requires_grad_(False), "no trainable parameter"),
        (lambda: nn.GRU(3, 1, batch_first=True), "returned a tuple"),
        (lambda: line(nn.Linear(3, 2)), r"return \(112, 1\)"),
        (lambda: None, "returned a NoneType"),
    ],
)
def test_a_module_that_cannot_be_trained_is_refused(make, words):
    with pytest.raises(sr.InputError, match=words):
        fitted(make)


IDS = np.floor(4 * X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x", "y"),
    [
        (lambda net, x: net.table(x[:, 0].long()), IDS, 900 + IDS[..., 0] ** 2),
        (lambda net, x: net.table(x[:, 0].long()) + net.f(x), IDS, 900 + IDS[..., 0] ** 2),
        (lambda net, x: net.f(x.log()), X + 0.5, np.log(X[..., 0] + 0.5)),
        (lambda net, x: 2 * net.f(x).sigmoid(), X, 2 / (1 + np.exp(-Y))),
        (lambda net, x: net.f(x).exp().view(-1), X, np.exp(X[..., 0])),
    ],
    ids=["tokens", "tokens and numbers", "logarithm", "sigmoid", "exponential"],
)
def test_what_a_module_cannot_take_standardised_it_gets_as_it_is(function, x, y):
    def make():
        return Net(function, f=nn.Linear(3, 1), table=nn.Embedding(4, 1, sparse=True))

    assert relative_error(fitted(make, x, y, steps=200), x, y) < 0.02


def test_standardising_can_be_turned_off():
    def make():
        return Net(lambda net, x: net.f((2 * torch.pi * x).sin()), f=nn.Linear(3, 1))

    y = np.sin(2 * np.pi * X[..., 0])
    assert relative_error(fitted(make, X, y, standardise=False), X, y) < 0.01
    ridge = sr.from_sklearn(Ridge(5), standardise=False)(TASK)
    ridge.fit(X, Y)
    np.testing.assert_allclose(ridge.predict(X), Ridge(5).fit(X[:, 0], Y).predict(X[:, 0])[:, None])


TABLE = pd.DataFrame(
    {
        "depth": 1 + X[:, 0, 0],
        "gaps": np.where(X[:, 0, 1] < 0.1, np.nan, X[:, 0, 2]),
        "count": pd.array([None, *range(127)], dtype="Int64"),
        "soil": RNG.choice(["clay", "sand", None], 128),
        "kind": pd.Categorical(RNG.choice(["a", "b"], 128)),
        "day": pd.date_range("2020-01-01", periods=128),
        "wet": X[:, 0, 1] > 0.5,
    },
    index=RNG.permutation(128),
)
NUMBERS = TABLE[["depth", "gaps", "count"]]
ON_A_TABLE = {"sizes": [32, 64, 100], "repeats": 1, "workers": 1, "progress": False}


def columns(*parts):
    return make_pipeline(make_column_transformer(*parts), LinearRegression())


@pytest.mark.parametrize(
    ("regressor", "x", "y"),
    [
        (columns(("passthrough", ["depth"])), NUMBERS, 2 * TABLE.depth),
        (columns((FunctionTransformer(np.log), ["depth"])), TABLE, np.log(TABLE.depth)),
        (columns((OneHotEncoder(), ["soil"])), TABLE, 3.0 * (TABLE.soil == "clay")),
        (
            make_pipeline(SimpleImputer(), LinearRegression()),
            NUMBERS.astype(float).values,
            X[..., 0],
        ),
        (
            HistGradientBoostingRegressor(learning_rate=1, max_iter=2),
            TABLE[["kind", "gaps"]],
            TABLE.kind == "a",
        ),
        (PoissonRegressor(alpha=0), X, np.exp(X[..., 0])),
        (
            TransformedTargetRegressor(func=np.log1p, inverse_func=np.expm1),
            X,
            np.expm1(9 * X[..., 0]),
        ),
    ],
    ids=["names", "logarithm", "text", "missing", "categories", "counts", "transformed labels"],
)
def test_a_pipeline_gets_the_table_that_it_was_written_for(regressor, x, y):
    result = sr.measure_rate(
        sr.Problem.from_data(x, y), {"mine": sr.from_sklearn(regressor)}, **ON_A_TABLE
    )
    assert result.fitted("mine").risk == result["mine"].points[-1]["risk"] < 1e-6 * np.var(y)


def test_a_table_comes_back_whole():
    sampler = sr.Problem.from_data(TABLE, TABLE.depth).sampler
    found = sampler.columns.frame(sampler.pool[0][:, 0], typed=True)
    expected = TABLE.set_index("depth", drop=False).loc[found.depth].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("estimator", ["knn", sr.from_torch(lambda task: line())])
@pytest.mark.parametrize(
    ("x", "words"),
    [
        (TABLE, "'soil' holds no numbers"),
        (NUMBERS, "NaN"),
        *((np.where(np.arange(128)[:, None] == row, np.nan, X[:, 0]), "NaN") for row in (0, 1, 71)),
    ],
)
def test_other_estimators_refuse_what_they_cannot_read_before_any_fit(
    estimator, x, words, tmp_path
):
    estimators = {"trees": sr.from_sklearn(HistGradientBoostingRegressor()), "mine": estimator}
    with pytest.raises(sr.InputError, match=f"mine cannot read.*{words}"):
        sr.measure_rate(sr.Problem.from_data(x, Y), estimators, out=tmp_path, **ON_A_TABLE)
    assert not list(tmp_path.iterdir())
