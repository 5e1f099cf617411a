from tests.models.conftest import saved  # noqa: F401
