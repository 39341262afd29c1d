"""The reference: the posterior mean on the true basis under the true law.

It is told which coordinates matter and each term's variance, so it shows what the sample allows.
Conjugate gradients on the Fourier kernels solve it without forming the design matrix.
"""

from scipy.sparse.linalg import LinearOperator, cg

from smoothrate._runkit.checks import InputError
from smoothrate.estimators.baselines.options import RidgeOptions
from smoothrate.estimators.task import Diverged, Task
from smoothrate.functions.floor import term_variances
from smoothrate.functions.input_laws import INPUT_LAWS
from smoothrate.functions.spaces import Floats


class Ridge:
    """Reads the target's frequencies, never its coefficients."""

    def __init__(self, task: Task, options: RidgeOptions) -> None:
        if (target := task.basis) is None:
            raise InputError("ridge needs the true basis; use it on a Mixed or Anisotropic space")
        a_dagger, self._noise = task.required_theory()
        variances = term_variances(a_dagger, len(target.coefficients))
        count = max(1, int((variances * task.information >= options.negligible).sum()))
        self.task, self._basis = task, target.basis_of(slice(count))
        self._space, self._to_uniform = target.space, INPUT_LAWS[task.inputs].to_uniform
        self._penalty = self._noise**2 / variances[:count]
        self.details = {"terms": count}

    def fit(self, x: Floats, y: Floats) -> None:
        x = self._space.arrange(self._to_uniform(x))
        y = y.reshape(len(x), -1)
        basis, penalty, shape = self._basis, self._penalty, (len(self._penalty),) * 2

        def normal_matrix(c: Floats) -> Floats:
            return basis.correlate(basis.combine(c, x, y.shape[1]), x) + penalty * c

        self.coefficients, unfinished = cg(
            LinearOperator(shape, normal_matrix, dtype=float),
            basis.correlate(y, x),
            M=LinearOperator(shape, lambda c: c / (y.size + penalty), dtype=float),
            rtol=min(1e-6, 1e-4 * self._noise),
            maxiter=20_000,
        )
        if unfinished:
            raise Diverged("conjugate gradients did not converge")

    def predict(self, x: Floats) -> Floats:
        arranged = self._space.arrange(self._to_uniform(x))
        outputs = arranged.shape[1] - self._space.a.shape[1] + 1
        return self._basis.combine(self.coefficients, arranged, outputs).reshape(len(x), -1)
