"""The estimators' options as a `config.json` stores them.

`rule` is one flat table, as in the first release: the constants of `transformer`, and those of the
loop that all other networks share. `options` has the rest, by estimator, and takes precedence. A
folder keeps both, so it resumes with the same constants whatever later releases choose.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, make_dataclass
from typing import Any

from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.settings import build
from smoothrate.estimators.baselines.options import NetworkOptions
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.estimators.searched.options import SearchOptions

Values = dict[str, Any]

_KEPT_NAMES = (
    "modes max_modes width steps batch growth penalty penalty_growth length_scale head_power "
    "band_power pooling pooled_from max_softening max_heads late_penalty late_head_power "
    "late_band_power score_steps score_penalty score_readout_lr score_sharpness score_products "
    "score_hardening score_growth"
)
# From a name in `rule` to the option that it sets.
_SEARCH = {name: name for name in _KEPT_NAMES.split()} | {
    "rate": "lr",
    "bend": "rounding",
    "remember_gradients": "saga",
    "ripening": "late_strength",
    "late_rate": "late_lr",
    "late_bend": "late_rounding",
    "score_rate": "score_lr",
}
_LOOP = {
    "growth": "growth",
    "loop_width": "width",
    "loop_steps": "base_steps",
    "loop_batch": "batch",
    "loop_rate": "lr",
    "loop_decay": "weight_decay",
}
_RULED = {"transformer": _SEARCH} | dict.fromkeys(
    ("transformer-plain", "mlp", "cnn", "maxpool"), _LOOP
)
# Every stored rule has these, and a rule that was stored before a feature existed goes without it.
_ALWAYS_STORED = {*_LOOP, "modes", "max_modes", "width", "steps", "batch", "rate", "max_heads"}
_BEFORE_THEY_EXISTED = {
    "ripening": 0.0,
    "pooling": 0.0,
    "remember_gradients": False,
    "score_rate": 0.012,
    "score_penalty": 20.0,
    "score_readout_lr": 0.03,
    "score_sharpness": 15.0,
    "score_products": 0,
    "score_hardening": 0.0,
    "score_growth": 0.0,
}


_TODAY = {
    name: getattr(options, option)
    for table, options in ((_SEARCH, SearchOptions()), (_LOOP, NetworkOptions()))
    for name, option in table.items()
}
TrainingRule = make_dataclass(
    "TrainingRule",
    [(name, type(value), value) for name, value in _TODAY.items()],
    namespace={"__module__": __name__},
    frozen=True,
    kw_only=True,
)


def stored_rule(values: Values, earlier: Values | None = None) -> Any:
    """The `TrainingRule` of a config. What a partial one omits is as `earlier`, or as today."""
    is_whole = values.keys() >= _ALWAYS_STORED
    return build(
        TrainingRule, (earlier or {}) | (_BEFORE_THEY_EXISTED if is_whole else {}) | values
    )


@dataclass(frozen=True)
class Constants:
    rule: Values
    options: dict[str, Values]

    def _from_rule(self, name: str) -> Values:
        return {option: self.rule[key] for key, option in _RULED.get(name, {}).items()}

    def of(self, name: str) -> Values:
        """Every option of a built-in estimator."""
        values = self._from_rule(name) | self.options.get(name, {})
        return asdict(build(BUILT_IN[name].options, values))

    def of_loop(self) -> Values:
        """What the rule sets for a user's torch module."""
        return {option: self.rule[key] for key, option in _LOOP.items() if option != "width"}

    def completed(self, names: Iterable[str]) -> "Constants":
        """With today's value for each option of these built-ins that is not yet stored."""
        options = dict(self.options)
        for name in dict.fromkeys([*options, *names]):
            ruled, own = self._from_rule(name), options.get(name, {})
            options[name] = {
                option: value
                for option, value in self.of(name).items()
                if option in own or option not in ruled
            }
        return Constants(self.rule, options)

    def to_config(self) -> Values:
        return {"rule": self.rule, "options": self.options}


def _table(name: str, value: object) -> Values:
    if not isinstance(value, dict):
        raise InputError(f"{name} is {value!r}; give names with their values")
    return value


def take_constants(values: Values, earlier: Constants | None = None) -> Constants:
    """Remove `rule` and `options` from `values`. The rest is as `earlier`, or as today."""
    rule = stored_rule(_table("rule", values.pop("rule", {})), earlier.rule if earlier else None)
    options = dict(earlier.options if earlier else {})
    for name, changes in _table("options", values.pop("options", {})).items():
        check_choice("an estimator in options", name, BUILT_IN)
        options[name] = options.get(name, {}) | _table(f"options of {name}", changes)
    constants = Constants(asdict(rule), options)
    for name in _RULED:
        constants.of(name)  # checks the rule's values
    return constants.completed(())
