import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "stress" in item.path.parts[-2:]:
            item.add_marker(pytest.mark.gpu)
