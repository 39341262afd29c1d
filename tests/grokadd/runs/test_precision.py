"""A run multiplies in the precision that it was asked for, and its result names it."""

import json
import shutil
from functools import partial

import pytest
import torch
from support import FIXTURES
from torch.utils._python_dispatch import TorchDispatchMode

import grokadd as ga
from grokadd import upgrade
from grokadd.runs.plan import resolve
from grokadd.runs.recipes import MODULAR, RECIPES

TINY = {"modulus": 7, "width": 8, "layers": 1, "batch": 8, "steps": 2, "eval_every": 1}

pytestmark = pytest.mark.usefixtures("no_report")


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.types.add(args[0].dtype)
        return function(*args, **kwargs or {})


def test_the_published_recipes_are_in_float32_and_a_flag_overrides_them():
    exact = {name for name in RECIPES if resolve({"recipe": name}).training.precision == "float32"}
    assert exact == {"paper", "paper-short", "modular", "modular-fast"}
    assert resolve({"recipe": "paper", "precision": "bfloat16"}).training.precision == "bfloat16"
    with pytest.raises(ga.InputError, match="float16"):
        resolve({"precision": "float16"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "asked"), [("study", None), ("paper-short", None), ("modular", "bfloat16")]
)
def test_the_result_names_the_precision_of_the_products(recipe, asked, device, tmp_path):
    with Products() as seen:
        run = ga.train(tmp_path, recipe=recipe, precision=asked, device=device, threads=1, **TINY)
    expected = asked or ("bfloat16" if (recipe, device) == ("study", "cuda") else "float32")
    assert json.loads((tmp_path / "result.json").read_text())["precision"] == expected
    assert (torch.bfloat16 in seen.types) == (run.result["precision"] == "bfloat16")


@pytest.mark.slow
@pytest.mark.gpu
def test_a_run_that_changed_devices_names_both_precisions_and_never_used_tf32(tmp_path, request):
    def stop(row):
        kernels = torch.backends.cuda
        raise StopIteration(kernels.matmul.fp32_precision, kernels.flash_sdp_enabled())

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with pytest.raises(StopIteration) as stopped:
        ga.train(tmp_path, device="cuda", on_eval=stop, **TINY)
    assert stopped.value.args == ("ieee", False)
    assert matmul.fp32_precision == "tf32"
    assert ga.train(tmp_path, device="cpu", **TINY).result["precision"] == "bfloat16+float32"


def test_stored_folders_keep_the_precision_that_they_had(tmp_path):
    run = ga.load_run(shutil.copytree(FIXTURES / "format-1/addition", tmp_path / "run"))
    assert (run.settings.precision, run.result["precision"]) == ("auto", "float32")
    unstated = {name: value for name, value in MODULAR.items() if name != "precision"}
    assert upgrade.recipe(unstated) == MODULAR
