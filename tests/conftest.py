import functools
import signal
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the files in tests/quick.txt")
    parser.addoption("--slow", action="store_true", help="also run the longest checks")
    parser.addoption(
        "--graphs", type=int, help="how many random graphs tests/compiler/accuracy draws"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def quick_files():
    files = set()
    for line in (HERE / "quick.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            if not (found := set(HERE.glob(line))):
                raise pytest.UsageError(f"{line} in tests/quick.txt names no file.")
            files |= found
    return files


def pytest_ignore_collect(collection_path, config):
    is_left_out = collection_path.is_file() and collection_path not in quick_files()
    return True if config.getoption("--quick") and is_left_out else None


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
