"""Holds ranks to one order of communication.

A device may run its collectives and sends one at a time, as they were issued, and each waits for its partners. So
before each one, a rank tells every partner what it is about to do with it, and waits to hear the same in return.
"""

import collections
import json
import socket
import time

_PATIENCE = 1.0  # seconds before a waiting rank looks for a cycle


class OrderError(RuntimeError):
    """On real devices this job could hang, or mix up its data."""


class Meetings:
    """One rank's side. All ranks are on one machine, and find each other through `store`."""

    def __init__(self, store, rank):
        self.store, self.rank = store, rank
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind("")  # to a new name that is not a file's
        self.socket.settimeout(_PATIENCE)
        store.set(f"address/{rank}", self.socket.getsockname())
        self.addresses, self.heard = {}, collections.defaultdict(collections.deque)
        self.told, self.matched = collections.Counter(), collections.Counter()

    def meet(self, parts, seconds):
        """`parts` holds (partner, what this rank does, what the partner must do). They may happen in any order."""
        offers, pending = collections.defaultdict(list), collections.defaultdict(list)
        for partner, ours, theirs in parts:
            if partner != self.rank:
                offers[partner].append(ours)
                pending[partner].append((ours, theirs))
        for partner, offer in offers.items():
            if partner not in self.addresses:
                self.addresses[partner] = self.store.get(f"address/{partner}")
            self.socket.sendto(json.dumps([self.rank, offer]).encode(), self.addresses[partner])
            self.told[partner] += len(offer)
        deadline = time.monotonic() + seconds
        while pending := {partner: left for partner in pending if (left := self._match(partner, pending[partner]))}:
            try:
                partner, offer = json.loads(self.socket.recv(2**16))
                self.heard[partner].append(offer)
            except TimeoutError:
                self._look_for_cycle(pending)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"ranks {sorted(pending)} did not join {parts[0][1]}") from None

    def _match(self, partner, parts):
        """The parts that the partner has not yet come to."""
        heard = self.heard[partner]
        while parts and heard:
            part = next((part for part in parts if part[1] in heard[0]), None)
            if part is None:
                raise OrderError(
                    f"ranks communicate in different orders: rank {self.rank} is at {parts[0][0]}, "
                    f"and rank {partner} at {heard[0][0]}"
                )
            parts.remove(part)
            heard[0].remove(part[1])
            self.matched[partner] += 1
            if not heard[0]:
                heard.popleft()
        return parts

    def _look_for_cycle(self, pending):
        """A rank is blocked by one that, as of its own last wait, had not yet said what the first needs to hear.

        If that holds all the way round, none of them can have left its wait, however old the reports are.
        """
        needs = {partner: [self.matched[partner] + len(parts), parts[0][0]] for partner, parts in pending.items()}
        self.store.set(f"waits/{self.rank}", json.dumps({"needs": needs, "told": self.told}))

        def report(rank):
            return json.loads(self.store.get(f"waits/{rank}")) if self.store.check([f"waits/{rank}"]) else None

        me = str(self.rank)
        paths, seen = [(me, report(me), [])], set()
        while paths:
            rank, waits, story = paths.pop()
            for partner, (count, doing) in waits["needs"].items():
                if partner in seen or not (theirs := report(partner)) or theirs["told"].get(rank, 0) >= count:
                    continue
                longer = [*story, f"rank {rank} waits for rank {partner} at {doing}"]
                if partner == me:
                    raise OrderError(f"ranks communicate in different orders: {'; '.join(longer)}")
                seen.add(partner)
                paths.append((partner, theirs, longer))
