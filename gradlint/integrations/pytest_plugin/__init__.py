"""The pytest plugin. Every run of pytest loads this, so it imports nothing more until it is used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradlint.integrations.pytest_plugin.expectation import Expectation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradlint").addoption(
        "--gradlint",
        action="store_true",
        help="trace each test that trains, and fail it on a confirmed fault",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_gradlint: leave this test untraced under --gradlint")
    if config.getoption("gradlint"):
        from gradlint.integrations.pytest_plugin.every_test import EveryTest

        config.pluginmanager.register(EveryTest(config))


@pytest.fixture
def assert_trains(request: pytest.FixtureRequest) -> Iterator[Callable[..., Expectation]]:
    """`with assert_trains(model, *parts, but=(), step=True):` fails unless its block trains these parts of
    the model and no other parameters. A part is a module, a parameter or a pattern of names."""
    from gradlint.integrations.pytest_plugin.expectation import Expectation

    made: list[Expectation] = []

    def expect(*args: Any, **kwargs: Any) -> Expectation:
        __tracebackhide__ = True
        made.append(Expectation(request.node, *args, **kwargs))
        return made[-1]

    yield expect
    if not all(each.was_entered for each in made):
        pytest.fail("`assert_trains(...)` checked nothing, since it was not used in a `with`", pytrace=False)
