from pathlib import Path

import pytest

_IN_THE_MAIN_SUITE = "test_a_combination_replies_as_a_cold_server_does[1]"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_trial = item.path.parent == Path(__file__).parent and not item.get_closest_marker("models")
        if is_trial and item.name != _IN_THE_MAIN_SUITE:
            item.add_marker("slow")
