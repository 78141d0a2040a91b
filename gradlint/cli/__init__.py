"""The `gradlint` command."""

import sys

from gradlint.cli.status import INTERRUPTED


def main() -> None:
    try:
        from gradlint.cli.commands import command  # here, so that an early Ctrl-C is as quiet as a late one

        command(prog_name="gradlint")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception:  # Python's own status for this is 1, which here means findings
        sys.excepthook(*sys.exc_info())
        print("error: gradlint itself failed; this is a bug in gradlint", file=sys.stderr)
        sys.exit(2)
