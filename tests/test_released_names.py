"""What the release a10732a exported, or named in its docs, is still found at its old path."""

import inspect
import pydoc
from dataclasses import fields
from importlib import import_module
from pkgutil import resolve_name

import pytest

import grokadd
import smoothrate
from grokadd.config.settings import Settings as RunSettings
from smoothrate.experiments.settings import SPACE_SETTINGS, Settings

MODULES = {
    "smoothrate": """
        approximation approximation_report construction curve_table estimate figures fit_curve
        fitting floor fourier importance measure piecewise piecewise_report plan power_law presets
        rate_experiment records relu_circuit report results spaces study sweep sweep_settings
        symbolic target_file targets theory estimators.adapters estimators.attention
        estimators.catalogue estimators.head_search estimators.importance_fit estimators.loop
        estimators.neighbours estimators.network estimators.ranking estimators.ridge
        estimators.rivals estimators.rule estimators.spline estimators.spline_kernels
        estimators.spline_steps estimators.task estimators.transformer _runkit.checks
        _runkit.command _runkit.device _runkit.folder _runkit.jit _runkit.jobs _runkit.lazy
        _runkit.numerals _runkit.presentation _runkit.seeds _runkit.settings _runkit.signals
        _runkit.simd _runkit.storage _runkit.tables _runkit.text _runkit.threads
    """,
    "grokadd": """
        ask checkpoints engines estimate evaluation experiment figures helix helix_report hub
        matrix_file model names optimizer problem_file problems published questions ranks recipes
        report run sampling settings stored_run study tensor_reader tensorboard_log tokens training
        analysis.carries analysis.grokking analysis.helix_fit analysis.patching fused fused.engine
        fused.kernels fused.network fused.packing studies.claims studies.design studies.figures
        studies.outcomes studies.report studies.running studies.tables
    """,
}
EXPORTS = {
    "smoothrate": """
        spaces:Anisotropic spaces:Mixed piecewise:Piecewise construction:construct_network
        power_law:fit_power_law estimators.adapters:from_sklearn estimators.adapters:from_torch
        results:load_result target_file:load_target measure:measure_rate targets:sample_data
        targets:sample_target
    """,
    "grokadd": """
        tokens:encode_number analysis.helix_fit:fit_helix stored_run:load_run experiment:train
    """,
}
DOCUMENTED = {
    "smoothrate": """
        symbolic:balance symbolic:predict_finite symbolic:predict_family spaces:kept_blocks
        targets:Target.norm piecewise:Piecewise.importance_of piecewise:Piecewise.order
        piecewise:Piecewise.gap_of estimators.network:Transformer.size floor:risk_floor
        estimators.attention:plain_attention estimators.spline_steps:TorchSteps
        estimators.ranking:RankedTransformer.predict estimators.rule:TrainingRule
        estimators.rule:stored_rule results:Result.plot _runkit.checks:InputError
    """,
    "grokadd": """
        analysis.grokking:measure_grokking evaluation:mark recipes:Recipe published:DEPTH
        stored_run:Run model:Transformer training:Trainer
    """,
}


def each(table):
    return [f"{package}.{name}" for package, names in table.items() for name in names.split()]


def test_every_old_module_imports():
    assert all(inspect.ismodule(import_module(name)) for name in each(MODULES))


@pytest.mark.parametrize("path", each(EXPORTS))
def test_an_old_path_gives_the_export_itself(path):
    package, name = import_module(path.partition(".")[0]), path.partition(":")[2]
    assert name in package.__all__
    assert resolve_name(path) is getattr(package, name)


@pytest.mark.parametrize("path", each(DOCUMENTED))
def test_what_the_docs_named_is_found(path):
    assert resolve_name(path) is not None


def exports():
    return [getattr(package, name) for package in (smoothrate, grokadd) for name in package.__all__]


@pytest.mark.parametrize("export", exports(), ids=lambda export: export.__name__)
def test_every_export_documents_its_arguments(export):
    text = inspect.getdoc(export)
    is_error = isinstance(export, type) and issubclass(export, Exception)
    names = [] if is_error else inspect.signature(export).parameters
    assert text
    assert [name for name in names if name not in text and name not in ("args", "kwargs")] == []


def test_help_shows_the_settings():
    for function, kind in ((smoothrate.measure_rate, Settings), (grokadd.train, RunSettings)):
        text = pydoc.render_doc(function)
        left_out = SPACE_SETTINGS if kind is Settings else ()
        assert [f.name for f in fields(kind) if f"{f.name}: " not in text] == [
            name for name in left_out if f"{name}: " not in text
        ]
