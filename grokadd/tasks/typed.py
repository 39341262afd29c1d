"""A list of problems that a person typed, for any task."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from grokadd.tasks.sequences import GAP, Sequences, as_array, join
from grokadd.tasks.task import Problems, Task, exact_integers
from smoothrate._runkit.checks import InputError


@dataclass(frozen=True)
class TypedProblems:
    task: Task
    operands: Problems
    answers: list[int | None]  # as typed, right or wrong

    def encode(self) -> Sequences:
        """Each prompt, followed by the reply that spells its typed answer if it has one."""
        task = self.task
        if not len(self.operands):
            raise InputError("problems is empty; give at least one")
        numbers = exact_integers(answer or 0 for answer in self.answers)
        answered = np.array([answer is not None for answer in self.answers])
        replies = np.where(answered[:, None], as_array(task.replies(self.operands, numbers)), GAP)
        sequences = join(task.prompts(self.operands), replies, task.pad_token)
        if sequences.tokens.shape[1] > task.max_length:
            raise InputError(
                f"the answer {self.answers[sequences.stop.argmax()]} does not fit in the model's "
                f"{task.max_length} positions; give a shorter one"
            )
        return sequences


def read_typed(task: Task, problems: Iterable[str]) -> TypedProblems:
    if isinstance(problems, str) or not isinstance(problems, Iterable):
        raise InputError(f"problems is {problems!r}; give a list, such as ['123+45']")
    parsed = [task.parse(text) for text in problems]
    operands = exact_integers(operands for operands, _ in parsed)
    answers = [answer for _, answer in parsed]
    return TypedProblems(task, operands.reshape(-1, len(task.operand_names)), answers)
