"""Describes rows of results in words, for captions and notes."""

from collections.abc import Iterator, Sequence
from typing import Any

from fsljax.core.text import shot_name
from fsljax.report.table.cells import Cell, Difference
from fsljax.report.table.entries import ResultRow


def describe_episodes(row: ResultRow) -> str:
    """Describes a row's episodes, apart from their shot and their number."""
    if row.get("variable"):
        return "Meta-Dataset's ways, shots and queries"
    if concentration := row.get("imbalance"):
        return (
            f"{row['way']}-way, {row['way'] * row['queries']} queries in Dirichlet({concentration:g}) shares"
        )
    return f"{row['way']}-way, {row['queries']} queries a class"


def describe_protocol(rows: Sequence[ResultRow]) -> str:
    """Describes the kind and the number of the episodes that these rows share."""
    counts = " / ".join(dict.fromkeys(f"{row['episodes']:,}" for row in rows))
    episodes = "disjoint episodes" if rows[0].get("disjoint") else "episodes"
    return f"{describe_episodes(rows[0])}, {counts} {episodes}"


def describe_data(row: ResultRow, fingerprint: str = "") -> str:
    about = ["synthetic"] if row.get("synthetic") else []
    about.append(f"split: {row['split']}")
    if fingerprint:
        about.append(f"images: {fingerprint}")
    return f"{row.get('data')} ({', '.join(about)})"


def describe_accuracy(cell: Cell) -> str:
    """Says how many seeds lie behind a cell's accuracy, and what its margin is."""
    if cell.spread is None:
        return "1 seed, ± the 95% interval over episodes"
    kind = "seeds" if cell.trainings > 1 else "episode seeds"
    return f"the mean of {len(cell.by_seed)} {kind}, ± their standard deviation (sd)"


def describe_difference(gap: Difference) -> str:
    return f"{'paired' if gap.paired else 'unpaired'}, ± the 95% interval over {gap.over}"


def evaluation_notes(row: ResultRow) -> Iterator[str]:
    """Yields the sentences that one evaluation's table has below it for this row."""
    if "note" in row:
        yield f"{row['method']} {row['note']}."
    if "validation_trials" in row:
        yield f"{row['method']} at {shot_name(row['shot'])} chose {_spelled(row['params'])}."
    if published := row.get("published"):
        yield (
            f"Published for {row['method']} at {shot_name(row['shot'])}, not measured here: "
            f"{published['accuracy']:.2f} ({published['source']})."
        )


def _spelled(params: dict[str, Any]) -> str:
    """Writes the transform and the classifier as a user would type them, with their numeric settings."""

    def spell(name: str, **settings: object) -> str:
        numbers = {k: v for k, v in settings.items() if type(v) in (int, float)}
        return ":".join([name, *(f"{k}={v}" for k, v in numbers.items())])

    return f"{spell(**params['transform'])}+{spell(**params['classifier'])}"
