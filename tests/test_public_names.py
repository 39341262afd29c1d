"""Every public name is there, and documents itself."""

import inspect
import pydoc
from dataclasses import fields

import pytest

import grokadd
import smoothrate
from grokadd.runs.recipes import Settings as RunSettings
from smoothrate.sweeps.settings import SPACE_SETTINGS, Settings

RELEASED = {
    smoothrate: """
        Anisotropic InputError Mixed Piecewise Problem Result Target Task construct_network
        estimator fit_power_law from_sklearn from_torch load_result load_target measure_rate
        risk_floor sample_data sample_target
    """,
    grokadd: """
        InputError Model Run Task encode_number fit_helix load_run measure_grokking train
    """,
}


def test_every_released_name_is_still_exported():
    for package, names in RELEASED.items():
        assert set(names.split()) <= set(package.__all__) & set(dir(package))
    assert grokadd.InputError is smoothrate.InputError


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
