"""A user's own task and model. A folder keeps their names and hashes, and never their code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NotRequired, TypedDict

from grokadd.tasks.contract import check_attributes, fingerprint
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.identity import identity, written_identity

Factory = Callable[[Task], Any]  # gives a torch module

CONFIG_KEYS = {"task": "user_task", "model": "user_model"}


class CodeRecord(TypedDict):
    name: str  # only ever shown
    hash: str
    written: NotRequired[str]  # a model's second hash; it is unchanged if either is


@dataclass(frozen=True)
class UserCode:
    task: Task | None = None
    model: Factory | None = None
    records: dict[str, CodeRecord] = field(default_factory=dict)  # for "task" and "model", if given

    def to_config(self) -> dict[str, CodeRecord]:
        return {CONFIG_KEYS[part]: record for part, record in self.records.items()}

    def require(self, config: Mapping[str, Any]) -> None:
        """Refuse a config whose task or model was a user's own, unless it was given again."""
        for part, key in CONFIG_KEYS.items():
            if key in config and part not in self.records:
                name = config[key].get("name") if isinstance(config[key], dict) else None
                raise InputError(
                    f"this run has its own {part}, {name!r}, and a folder's code is never run; "
                    f"give it again, as {part}= in Python or as --{part} MODULE:NAME"
                )

    def changes(self, config: Mapping[str, Any]) -> dict[str, str]:
        """For each part that is not the one in `config`, a sentence that says so."""
        found = {}
        for part, record in self.records.items():
            stored = config.get(CONFIG_KEYS[part])
            if not isinstance(stored, dict):
                found[part] = f"it has the built-in {part}, not {record['name']!r}"
            elif not any(stored.get(key, "") == record.get(key) for key in ("hash", "written")):
                found[part] = f"its {part} {stored.get('name')!r} is not today's {record['name']!r}"
                if "written" in record and "written" not in stored:
                    found[part] += ", or was stored under another version of Python"
        return found


BUILT_IN = UserCode()


def _imported(flag: str, name: str | None) -> Any:
    if name is None:
        return None
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{flag} {name!r} cannot be imported ({error}); give MODULE:NAME, of a module in this "
            "folder or on PYTHONPATH"
        ) from None


def import_code(task: str | None, model: str | None) -> tuple[Task | None, Factory | None]:
    """What a command line names. A task's class or function is called without arguments."""
    found = _imported("task", task)
    if callable(found) and not isinstance(found, Task):
        try:
            found = found()
        except TypeError as error:
            raise InputError(f"task {task!r} cannot be made ({error}); name an instance") from None
    return found, _imported("model", model)


def user_code(task: Task | None, model: Factory | None) -> UserCode:
    """Check and hash them, before training can alter any state that they hold."""
    records: dict[str, CodeRecord] = {}
    if task is not None:
        check_attributes(task)
        records["task"] = {"name": type(task).__name__, "hash": fingerprint(task)}
    if model is not None:
        is_built = hasattr(model, "state_dict") and not isinstance(model, type)
        if is_built or not callable(model):
            raise InputError(
                f"model is a {type(model).__name__}; give a function that takes the task and "
                "builds a new torch module"
            )
        name = getattr(model, "__name__", type(model).__name__)
        records["model"] = {"name": name, "hash": identity(model)}
        records["model"]["written"] = written_identity(model)
    return UserCode(task, model, records)
