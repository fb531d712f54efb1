"""Real processes that ask for one corpus at once, or die while they prepare it."""

import contextlib
import json
import logging
import multiprocessing
import os
import resource
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import support.ranks  # noqa: F401  # it sets what the fork server imports
from ssm_megatron_launch.data import cache, publishing
from ssm_megatron_launch.data.corpus import find_corpora
from ssm_megatron_launch.data.preparation import prepare
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.sections.data import Data

LINES = [f"document {number} " * 9 for number in range(2000)]
TOKENS = [token for line in LINES for token in (*line.encode(), 255)]
PATIENCE = 120


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache é"))
    (path := tmp_path / "mes données.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in LINES))
    return path


def cached_tokens(path):
    (found,) = find_corpora(Data(path=str(path), sequence_length=4, validation_fraction=0))
    return np.fromfile(f"{found.train.prefix}.bin", np.uint16).tolist()


def prepared_tokens(path):
    prepare([path], str(path.parent / "out/c"), Data(path="a", sequence_length=4).load_tokenizer(), "text", False)
    return np.fromfile(path.parent / "out/c.bin", np.uint16).tolist()


def _ask(pipe, cache_home, function, path, midway, node):
    """Sends what it logs, and then its result. `midway` is what happens once it has written 100 kB."""

    def pause(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        pipe.send("midway")
        pipe.recv()

    os.environ["XDG_CACHE_HOME"] = cache_home
    publishing._SILENT_WAIT = 0
    if node:
        socket.gethostname = lambda: node
    logger, handler = logging.getLogger("ssm_megatron_launch.data"), logging.Handler()
    handler.emit = lambda record: pipe.send(record.getMessage().split()[0])
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if midway:
        signal.signal(signal.SIGXFSZ, pause if midway == "pause" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    try:
        pipe.send("right" if function(path) == TOKENS else "wrong")
    except UserError as error:
        pipe.send(str(error))


class Asker:
    def __init__(self, path, function, midway, node):
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_ask, args=(theirs, os.environ["XDG_CACHE_HOME"], function, path, midway, node)
        )
        self.process.start()
        theirs.close()

    def hear(self):
        assert self.pipe.poll(PATIENCE), "the process hung"
        return self.pipe.recv()

    def rest(self):
        heard = []
        with contextlib.suppress(EOFError):
            while True:
                heard.append(self.hear())
        return heard


@pytest.fixture
def ask(corpus):
    started = []

    def start(function=cached_tokens, midway=None, node=None):
        started.append(Asker(corpus, function, midway, node))
        return started[-1]

    yield start
    for asker in started:
        asker.process.kill()
        asker.process.join()


def leftovers(corpus):
    return list(corpus.parent.rglob("*.partial"))


def test_one_of_many_takes_over_from_a_killed_preparer(corpus, ask):
    first = ask(midway="pause")
    assert [first.hear(), first.hear()] == ["Preparing", "midway"]
    (half_done,) = leftovers(corpus)
    assert 0 < (half_done / "train.bin").stat().st_size < 2 * len(TOKENS)
    others = [ask() for _ in range(4)]
    assert [other.hear() for other in others] == ["Waiting"] * 4
    first.process.kill()
    assert sorted(other.rest() for other in others) == [["Preparing", "right"], ["right"], ["right"], ["right"]]
    assert ask().rest() == ["right"] and not leftovers(corpus)


def test_nodes_that_do_not_see_each_others_lock_both_get_the_corpus(corpus, ask):
    first = ask(midway="pause")
    assert [first.hear(), first.hear()] == ["Preparing", "midway"]
    (lock,) = corpus.parent.rglob("*.lock")
    lock.unlink()
    assert ask(node="another").rest() == ["Preparing", "right"]
    first.pipe.send("go on")
    assert first.rest() == ["right"] and not leftovers(corpus)


def test_failed_write_is_one_message_and_leaves_nothing(corpus, ask):
    assert "cannot prepare the corpus in" in ask(midway="fail").rest()[-1]
    assert not leftovers(corpus) and cached_tokens(corpus) == TOKENS


def test_prepare_commands_take_turns_and_clear_up_after_a_killed_one(corpus, ask):
    first = ask(prepared_tokens, midway="pause")
    assert first.hear() == "midway" and not (corpus.parent / "out/c.bin").exists()
    others = [ask(prepared_tokens) for _ in range(2)]
    assert [other.hear() for other in others] == ["Waiting"] * 2
    first.process.kill()
    refused, written = sorted(other.hear() for other in others)
    assert "give --overwrite" in refused and written == "right" and not leftovers(corpus)


@pytest.mark.parametrize(
    ("name", "damage"),
    [("train.bin", lambda path: os.truncate(path, 10)), ("train.idx", Path.unlink), ("prepared.json", Path.unlink)],
    ids=["cut-short", "no-index", "no-description"],
)
def test_damaged_entry_is_prepared_again(corpus, caplog, name, damage):
    cached_tokens(corpus)
    damage(*corpus.parent.rglob(name))
    assert cached_tokens(corpus) == TOKENS
    assert "preparing the corpus again" in caplog.text and name in caplog.text


def test_file_that_grows_meanwhile_is_not_kept_under_its_old_content(corpus, caplog):
    def grow(record):
        corpus.write_text(whole + '{"text": "late"}')
        return True

    whole, logger = corpus.read_text(), logging.getLogger(cache.__name__)
    logger.addFilter(grow)
    try:
        with caplog.at_level(logging.INFO, cache.__name__), pytest.raises(UserError, match="changed while"):
            cached_tokens(corpus)
    finally:
        logger.removeFilter(grow)
    corpus.write_text(whole)
    assert cached_tokens(corpus) == TOKENS
