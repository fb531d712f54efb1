"""Runs code once for each rank of candidate, whatever tables it meets."""

from collections.abc import Callable
from typing import TypeVar
from unittest import mock

from ssm_megatron.ops.backends.choices import Choice
from ssm_megatron.ops.backends.triton import tuning

Result = TypeVar("Result")


def each_candidate(run: Callable[[int], Result]) -> list[Result]:
    """The results of `run(index)`, in which every untuned kernel takes its candidate at `index`, or its last."""
    results: list[Result] = []
    lengths = [1]

    def defaults(table: tuning.Table) -> Choice:
        lengths.extend(map(len, table.values()))
        return tuning.nth(table, len(results))

    with mock.patch.object(tuning, "defaults", defaults):
        while len(results) < max(lengths):
            results.append(run(len(results)))
    return results
