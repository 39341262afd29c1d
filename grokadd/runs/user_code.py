"""A user's own task, model and parts of a step. A folder keeps hashes of them, and no code."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NotRequired, TypedDict

from grokadd.tasks.contract import check_attributes, fingerprint
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.identity import identity, written_identity

Factory = Callable[[Task], Any]  # gives a torch module

OPENED_WITH = ("task", "model")  # a stored run needs these to open, and the others to go on
STEP_PARTS = ("optimizer", "schedule", "loss", "gradient_filter")
CONFIG_KEYS = {part: f"user_{part}" for part in (*OPENED_WITH, *STEP_PARTS, "metrics")}


class CodeRecord(TypedDict):
    name: str  # only ever shown
    hash: str
    written: NotRequired[str]  # a second hash; the code is unchanged if either is


@dataclass(frozen=True)
class UserCode:
    task: Task | None = None
    model: Factory | None = None
    records: dict[str, CodeRecord] = field(default_factory=dict)  # of the parts that are given
    optimizer: Callable[..., Any] | None = None
    schedule: Callable[[int, int], float] | None = None
    loss: Callable[..., Any] | None = None
    gradient_filter: Callable[[], Any] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def has_foreign_model(self) -> bool:
        """False for a subclass of our transformer, which takes the run's sizes and optimiser."""
        if not isinstance(self.model, type):
            return self.model is not None
        from grokadd.models.transformer import Transformer  # torch is slow to load

        return not issubclass(self.model, Transformer)

    def to_config(self) -> dict[str, CodeRecord]:
        return {CONFIG_KEYS[part]: record for part, record in self.records.items()}

    def require(self, config: Mapping[str, Any], parts: Collection[str] = OPENED_WITH) -> None:
        """Refuse a config in which one of `parts` was a user's own, unless it was given again."""
        for part, key in CONFIG_KEYS.items():
            if key in config and part in parts and part not in self.records:
                flag = f" or as --{part} MODULE:NAME" if part in OPENED_WITH else ""
                name = config[key].get("name") if isinstance(config[key], dict) else None
                raise InputError(
                    f"this run has its own {part}, {name!r}, and a folder's code is never run; "
                    f"give it again, as {part}= in Python{flag}"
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


def _record(code: Any) -> CodeRecord:
    name = getattr(code, "__name__", type(code).__name__)
    return {"name": name, "hash": identity(code), "written": written_identity(code)}


def user_code(
    task: Task | None, model: Factory | None, metrics: Any = None, **parts: Any
) -> UserCode:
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
        records["model"] = _record(model)
    for part, code in parts.items():
        if code is not None:
            if not callable(code):
                raise InputError(f"{part} is {code!r}; give a function or a class")
            records[part] = _record(code)
    if metrics is not None and not (
        isinstance(metrics, Mapping)
        and all(isinstance(name, str) and callable(each) for name, each in metrics.items())
    ):
        raise InputError(f'metrics is {metrics!r}; give a dict like {{"rank": lambda model: 3}}')
    if metrics:  # known by their names, since they change no weight
        names = ", ".join(sorted(metrics))
        records["metrics"] = {"name": names, "hash": identity(names)}
    return UserCode(task, model, records, metrics=dict(metrics or {}), **parts)


def split_request(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], UserCode]:
    """The arguments of `train`, as settings and as code."""
    request = dict(arguments)
    if "from" in request:  # the flag's name, which Python takes only as **{"from": ...}
        request["from_run"] = request.pop("from")
    named = isinstance(request.get("optimizer"), str)  # then it is a setting
    code = {p: request.pop(p, None) for p in CONFIG_KEYS if not (named and p == "optimizer")}
    return request, user_code(**code)
