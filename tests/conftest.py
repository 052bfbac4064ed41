import signal

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the longest checks")
    parser.addoption(
        "--graphs", type=int, help="how many random graphs tests/compiler/accuracy draws"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def private_database(tmp_path_factory):
    """No test reads or writes the user's own tuning records, or gets what another compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORIZE_DB", str(tmp_path_factory.mktemp("db") / "default.db"))
        patch.setenv("TENSORIZE_NO_CACHE", "1")
        yield
