"""Each program of cases/*.txt gets the findings that its comments mark, and no others."""

from pathlib import Path

import pytest
from lint.programs import marks, read_cases
from support import lint, write


def case(name, files):
    """Those of misses.txt are known to go wrong."""
    return pytest.param(files, id=name, marks=[pytest.mark.xfail(strict=True)] * name.startswith("misses:"))


@pytest.mark.parametrize("files", [case(*each) for each in read_cases(with_misses=True)])
def test_case(files, tmp_path):
    write(tmp_path, files)
    assert marks(files) == sorted(
        (Path(f.span.filename).relative_to(tmp_path).as_posix(), f.span.row, f"{f.code} {f.severity.value}")
        for f in lint(tmp_path)
    )
