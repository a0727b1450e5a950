import pytest
from support.training import small_data, small_model
from support.tuning import clock, empty_store  # noqa: F401


@pytest.fixture
def small():
    return [*small_data(), *small_model()]
