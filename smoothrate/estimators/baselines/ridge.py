"""The reference: the posterior mean on the true basis under the true law.

It is told which coordinates matter and each term's variance, so it shows what the sample allows.
Conjugate gradients on the Fourier kernels solve it without forming the design matrix.
"""

from scipy.sparse.linalg import LinearOperator, cg

from smoothrate.estimators.task import Diverged, Task
from smoothrate.functions.floor import term_variances
from smoothrate.functions.spaces import Floats
from smoothrate.functions.targets import Target

# A term whose variance is below this share of σ²/m would gain under that share of its own risk.
_NEGLIGIBLE = 0.01


class Ridge:
    """Reads the target's frequencies, never its coefficients."""

    def __init__(self, task: Task, target: Target) -> None:
        variances = term_variances(task.a_dagger, len(target.coefficients))
        count = max(1, int((variances * task._information >= _NEGLIGIBLE).sum()))
        self.task, self._basis = task, target._basis_of(slice(count))
        self._space = target.space
        self._penalty = task.noise**2 / variances[:count]
        self.details = {"terms": count}

    def fit(self, x: Floats, y: Floats) -> None:
        x = self._space._arrange(x)
        y = y.reshape(len(x), -1)
        basis, penalty, shape = self._basis, self._penalty, (len(self._penalty),) * 2

        def normal_matrix(c: Floats) -> Floats:
            return basis.correlate(basis.combine(c, x, y.shape[1]), x) + penalty * c

        self.coefficients, unfinished = cg(
            LinearOperator(shape, normal_matrix, dtype=float),
            basis.correlate(y, x),
            M=LinearOperator(shape, lambda c: c / (y.size + penalty), dtype=float),
            rtol=min(1e-6, 1e-4 * self.task.noise),
            maxiter=20_000,
        )
        if unfinished:
            raise Diverged("conjugate gradients did not converge")

    def predict(self, x: Floats) -> Floats:
        arranged = self._space._arrange(x)
        outputs = arranged.shape[1] - self._space.a.shape[1] + 1
        return self._basis.combine(self.coefficients, arranged, outputs).reshape(len(x), -1)
