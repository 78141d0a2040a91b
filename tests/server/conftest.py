import pytest
from server.editor import Editor


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    editor = Editor(tmp_path_factory.mktemp("workspace"))
    yield editor
    assert editor.leave() == 0


@pytest.fixture
def editor(running):
    """One server for all, since it takes a second to start. Each test's folder is a project of its own."""
    yield running
    running.close_all()
