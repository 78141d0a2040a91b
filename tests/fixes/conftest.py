from facts.conftest import pytest_pyfunc_call, rank, second_rank  # noqa: F401
