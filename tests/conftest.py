import pytest
from threadpoolctl import threadpool_limits

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    with threadpool_limits(1):
        yield
