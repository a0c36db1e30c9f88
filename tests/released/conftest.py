from tests.end_to_end.conftest import project  # noqa: F401
