import pytest

from smoothrate._runkit.threads import limit_threads


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in a sweep's worker."""
    with limit_threads(1):
        yield
