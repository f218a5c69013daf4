"""What a check found."""

from collections.abc import Sequence


class CheckResult:
    """Prints as a table, and is true if the check passed.

    Attributes:
        passed: Whether nothing is at fault.
        culprits: The parameters, modules, inputs or outputs at fault, the origin first.
        rows: The table, a dict for each line.
        notes: What else there is to say, in words.
    """

    __module__ = "traintape"

    def __init__(
        self, title: str, rows: Sequence[dict[str, str | float | None]], culprits: Sequence[str], notes: Sequence[str]
    ) -> None:
        self._title = title
        self.rows, self.culprits, self.notes = list(rows), list(culprits), list(notes)
        self.passed = not culprits

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """Raises an `AssertionError` that names the culprits, if there are any."""
        __tracebackhide__ = True  # pytest then shows the caller's line.
        if not self.passed:
            raise AssertionError(f"{self._title} failed at {', '.join(self.culprits)}\n\n{self}")

    def __repr__(self) -> str:
        cells = [[_cell(value) for value in row.values()] for row in self.rows]
        table = [list(self.rows[0]), *cells] if cells else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        return "\n".join([f"{self._title}: {'passed' if self.passed else 'FAILED'}", *lines, *self.notes])


def _cell(value: str | float | None) -> str:
    return "none" if value is None else value if isinstance(value, str) else f"{value:.3g}"
