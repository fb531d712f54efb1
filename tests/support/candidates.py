"""Runs code once for each rank of candidate, whatever tables it meets."""

from unittest import mock

from ssm_megatron.backends.triton import tuning


def each_candidate(run):
    """The results of `run(index)`, in which every untuned kernel takes its candidate at `index`, or its last."""
    results, lengths = [], [1]

    def defaults(table):
        lengths.extend(map(len, table.values()))
        return tuning.nth(table, len(results))

    with mock.patch.object(tuning, "defaults", defaults):
        while len(results) < max(lengths):
            results.append(run(len(results)))
    return results
