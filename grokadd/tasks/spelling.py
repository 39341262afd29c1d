"""Ways to spell `BOS a + b = c EOS`, after Lee et al., Teaching Arithmetic to Small Transformers.

With a token for each digit, numbers are padded with zeros to a fixed width, so that a column keeps
its position from problem to problem. Written-out steps run from the units up, each ended by ";":

- a sum or difference has a step for each column: its two digits, the result's digit and the carry;
- a product has a step for each digit of b: that digit, a times it, and the running total without
  the digits that are already final. Both numbers are written units first.
"""

from collections.abc import Sequence

from grokadd.tasks import tokens as pairs
from grokadd.tasks.addition import OPERATORS
from grokadd.tasks.questions import parse_question
from grokadd.tasks.settings import ANSWERS, MAX_DIGITS, MAX_SEQUENCE, TOKENS
from grokadd.tasks.task import Answers, Problems, Task, exact_integers
from smoothrate._runkit.checks import InputError, check_choice, check_integer

BEYOND = 2  # digits past the trained length that the model has positions for, and is scored on
_LONGEST_NUMBER = 100  # digits; a longer reply counts as no number, lest its squared error overflow


def _digits(number: int, width: int) -> list[int]:
    return [*map(int, str(number).zfill(width))]


def _column_steps(a: int, b: int, width: int, operation: str) -> list[list[int]]:
    """A difference is worked out as the larger minus the smaller."""
    if operation == "sub":
        a, b = max(a, b), min(a, b)
    steps, carry = [], 0
    for top, bottom in zip(_digits(a, width)[::-1], _digits(b, width)[::-1], strict=True):
        carry, digit = divmod(OPERATORS[operation](top, bottom) + carry, 10)
        steps.append([top, bottom, digit, abs(carry)])
    return steps


def _product_steps(a: int, b: int, width: int) -> list[list[int]]:
    steps, total = [], 0
    for digit in _digits(b, width)[::-1]:
        total = total // 10 + a * digit
        partial, running = (_digits(number, width + 1)[::-1] for number in (a * digit, total))
        steps.append([digit, *partial, *running])
    return steps


class Spelled(Task):
    """The tokens of a task on whole numbers. A subclass says which problems there are.

    Arguments:
        operation: "add", "sub" or "mul".
        digits: The most digits of an operand in training.
        tokens: "digit", or tokens of up to two digits cut from the left ("l2r") or right ("r2l").
        answer: "plain"; "reversed", its tokens from last to first; or "steps", which come first.
        test_digits: The most digits that it can be asked; by default `BEYOND` more.
        padded: Whether digit tokens are padded to `digits`, or only to the longer operand.
    """

    def __init__(
        self,
        operation: str,
        digits: int,
        tokens: str,
        answer: str,
        test_digits: int | None = None,
        padded: bool = True,
    ) -> None:
        if test_digits is not None:
            check_integer("test_digits", test_digits, digits + 1, MAX_SEQUENCE // 3)
        self.test_digits, self.padded = test_digits or digits + BEYOND, padded
        check_choice("operation", operation, OPERATORS)
        check_integer("digits", digits, 1, MAX_DIGITS)
        check_choice("tokens", tokens, TOKENS)
        check_choice("answer", answer, ANSWERS)
        if answer == "steps" and tokens != "digit":
            raise InputError(f"steps are written digit by digit; give tokens digit, not {tokens}")
        self.operation, self.digits, self.tokens, self.answer = operation, digits, tokens, answer
        numbers = 10 if tokens == "digit" else pairs.NUMBER_TOKENS
        self.number_tokens = range(numbers)
        self.sign_token, self.equals_token, self.pad_token, self.start_token = range(
            numbers, numbers + 4
        )
        self.end_token: int = numbers + 4
        self.step_token = numbers + 5
        self.vocabulary = numbers + (6 if tokens == "digit" else 5)

        # At worst every digit has a token, as in 1000; a reply has a sign and an end too.
        width = self.test_digits
        largest = 10**width - 1
        self.longest_reply = len(self._steps(largest, largest)) + self._answer_width(width) + 2
        self.max_length = 2 * width + 3 + self.longest_reply
        if self.max_length > MAX_SEQUENCE:
            raise InputError(
                f"{operation} with {width} digits takes {self.max_length} tokens, "
                f"and the limit is {MAX_SEQUENCE}; give fewer digits, or answer reversed"
            )

    def _width(self, a: int, b: int) -> int:
        return max(self.digits * self.padded, len(str(max(a, b))))

    def _answer_width(self, width: int) -> int:
        return {"add": width + 1, "sub": width, "mul": 2 * width}[self.operation]

    def _spell(self, number: int, width: int) -> list[int]:
        if self.tokens == "digit":
            return _digits(number, width)
        return pairs.cut_digits(str(number), self.tokens)

    def _steps(self, a: int, b: int) -> list[int]:
        if self.answer != "steps":
            return []
        if self.operation == "mul":
            steps = _product_steps(a, b, self._width(a, b))
        else:
            steps = _column_steps(a, b, self._width(a, b), self.operation)
        return [token for step in steps for token in (*step, self.step_token)]

    def _prompt(self, a: int, b: int) -> list[int]:
        left, right = (self._spell(operand, self._width(a, b)) for operand in (a, b))
        return [self.start_token, *left, self.sign_token, *right, self.equals_token]

    def _reply(self, a: int, b: int, answer: int) -> list[int]:
        number = self._spell(abs(answer), self._answer_width(self._width(a, b)))
        if self.answer == "reversed":
            number.reverse()
        sign = [self.sign_token] if answer < 0 else []
        return [*self._steps(a, b), *sign, *number, self.end_token]

    def answers(self, problems: Problems) -> Answers:
        return exact_integers(OPERATORS[self.operation](a, b) for a, b in problems.tolist())

    def prompts(self, problems: Problems) -> list[list[int]]:
        return [self._prompt(a, b) for a, b in problems.tolist()]

    def replies(self, problems: Problems, answers: Answers) -> list[list[int]]:
        solved = zip(problems.tolist(), answers.tolist(), strict=True)
        return [self._reply(a, b, answer) for (a, b), answer in solved]

    def decode(self, reply: Sequence[int]) -> int | None:
        """The number after the last step."""
        number = list(reply)
        while self.step_token in number:
            number = number[number.index(self.step_token) + 1 :]
        negative = self.operation == "sub" and number[:1] == [self.sign_token]
        number = number[1:] if negative else number
        if not number or max(number) >= len(self.number_tokens):
            return None
        text = "".join(map(str, number[::-1] if self.answer == "reversed" else number))
        if len(text) > _LONGEST_NUMBER:
            return None
        return -int(text) if negative else int(text)

    def parse(self, text: str) -> tuple[tuple[int, ...], int | None]:
        a, b, expected = parse_question(text, self.operation, 10**self.test_digits)
        return (a, b), expected
