"""A tensor that was saved in any flat ranges is read back in any others, and no changed byte reaches a reader."""

import itertools
import math
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_megatron.errors import UserError
from ssm_megatron.storage import checksums, reading
from ssm_megatron.storage.files import ChangedError
from ssm_megatron.storage.manifest import INDEX, write_manifest
from ssm_megatron.storage.pieces import Piece, rectangles
from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron.storage.writing import serialized, write_index, write_pieces


def pieces_of(whole, start, end):
    views = rectangles(whole.view(-1)[start:end], start, whole.shape)
    return [Piece("weight", tuple(whole.shape), offset, values) for offset, values in views]


def save(folder, whole, ranges):
    files = [write_pieces(folder / f"{n}.distcp", pieces_of(whole, *own), {}) for n, own in enumerate(ranges)]
    write_manifest(folder, write_index(folder, files, serialized({})))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), max_size=3), st.sampled_from([7, 64, 2**16]), st.sampled_from([8, 2**24]), st.data())
def test_any_ranges_are_read_from_any_others(shape, block, most_held, data):
    whole = torch.arange(float(size := math.prod(shape))).view(shape)
    cuts = st.lists(st.integers(0, size), max_size=3).map(lambda own: [*itertools.pairwise([0, *sorted(own), size])])
    with tempfile.TemporaryDirectory() as name, mock.patch.object(reading, "_MOST_HELD", most_held):
        with mock.patch.object(checksums, "BLOCK", block):
            save(Path(name), whole, data.draw(cuts))
        for start, end in data.draw(cuts):
            found, expected = torch.full((2, *shape), -1.0, dtype=torch.float64)
            expected.view(-1)[start:end] = torch.arange(start, end)
            CheckpointReader(Path(name)).read(pieces_of(found, start, end))
            assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["0.distcp", INDEX])
def test_a_changed_byte_anywhere_is_found_as_it_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(checksums, "BLOCK", 1024)
    save(tmp_path, whole := torch.rand(40, 25), [(0, 1000)])
    content = (tmp_path / name).read_bytes()
    for place in [*range(0, len(content), 97), len(content) - 1]:
        (tmp_path / name).write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(ChangedError, match=f"damaged at {name}: its checksum has changed"):
            CheckpointReader(tmp_path).read(pieces_of(whole, 0, 1000))


@pytest.mark.parametrize("ranges", [[(0, 5)], [(0, 7), (5, 12)], [(0, 6), (0, 6)]], ids=["gap", "overlap", "twice"])
def test_pieces_that_do_not_make_the_whole_are_not_published(tmp_path, ranges):
    with pytest.raises(ValueError, match="did not save each part of weight exactly once"):
        save(tmp_path, torch.zeros(3, 4), ranges)


def test_another_size_is_refused_unless_rows_may_grow(tmp_path):
    save(tmp_path, torch.ones(3, 4), [(0, 12)])
    reader, grown = CheckpointReader(tmp_path), torch.full((5, 4), math.nan)
    with pytest.raises(UserError, match=r"has weight of size \(3, 4\), and the model needs \(5, 4\)"):
        reader.read(pieces_of(grown, 0, 20))
    reader.read(pieces_of(grown, 0, 14) + pieces_of(grown, 14, 20), growing=["weight"])
    assert grown.sum(1).tolist() == [4, 4, 4, 0, 0]
