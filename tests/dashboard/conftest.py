"""One TensorBoard and one page serve all the browser tests, each of which writes the runs that it needs."""

import pytest

from tests.dashboard.browser import Tab, chromium, tensorboard


@pytest.fixture(scope="package")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="package")
def address(logs):
    with tensorboard(logs) as address:
        yield address


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def opened(browser, address):
    return Tab(browser, address)


@pytest.fixture
def tab(opened):
    """Must end without an error on the console or a request to another host."""
    opened.problems.clear()
    yield opened
    opened.page.set_viewport_size(Tab.SIZE)
    assert opened.problems == []
