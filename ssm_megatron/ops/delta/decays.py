"""The torch backend's decays within a chunk, and the scores that they weigh.

N chunks of Q tokens, R value heads for each of G key heads, and M = N G R. `readers` [N,G,2,Q,K] is a chunk's queries
and then its keys. Token j writes and token i reads, and their score is

    scores[i,j] = sum over d of reader[i,d] key[j,d] exp(log_decay[j+1,d] + ... + log_decay[i,d])

for j <= i if the reader is a query, and j < i if it is a key. Both classes have `from_start` and `to_end` [M,Q,1 or K],
the decay up to and including each token and that after it, and the chunk's `total` [M,1 or K,1].

The gradient of a token's log decay adds up the paths that cross it and subtracts nothing, as `ssd`'s does. So it is
zero where the decay erases the state, however large a factor the caller's own derivative then applies.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssm_megatron.ops.backends.torch.steps import Decays, exponential
from ssm_megatron.ops.delta.triangles import half_sizes, halves, squares


class HeadDecay:
    """One decay for a head, which comes out of the sum over channels. A key head's products serve all R heads."""

    def __init__(self, log_decay: Tensor) -> None:
        """From [M,Q,1]."""
        decays = Decays(log_decay[..., 0])
        self.from_start, self.to_end, self.total = (
            t[..., None] for t in (decays.from_start, decays.to_end, decays.total)
        )
        self.causal = decays.causal
        self.between = decays.between(slice(None)).mul_(decays.into[:, :, None]).div_(decays.into[:, None]).tril_()

    def scores(self, readers: Tensor) -> Tensor:
        """[M,2,Q,Q]."""
        products = (readers.flatten(2, 3) @ readers[:, :, 1].mT).unflatten(2, (2, -1))
        products[:, :, 1].diagonal(0, 2, 3).zero_()
        return (products[:, :, None] * _by_key_head(self.between, readers)[:, :, :, None]).flatten(0, 2)

    def backward(
        self, readers: Tensor, scores: Tensor, d_scores: Tensor, d_readers: Tensor, d_from: Tensor, d_to: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `readers` and of the log decay. It may overwrite those that it is given.

        `d_readers` [M,2,Q,K] is what each head has found so far. `d_from` and `d_to` [M,Q,K] are the gradients of the
        logarithms of `from_start` and `to_end`, channel by channel.
        """
        paths = torch.addcmul(d_scores[:, 0] * scores[:, 0], d_scores[:, 1], scores[:, 1])
        d_log_decay = (paths @ (1 - self.causal)).mul_(self.causal).sum(1)
        d_log_decay += d_from.sum(2).flip(1).cumsum(1).flip(1)
        d_log_decay[:, 1:] += d_to.sum(2).cumsum(1)[:, :-1]

        d_scores[:, 1].diagonal(0, 1, 2).zero_()
        d_products = _over_heads(d_scores.mul_(self.between[:, None]), readers).flatten(2, 3)
        d_readers = _over_heads(d_readers, readers)
        d_readers += (d_products @ readers[:, :, 1]).view(readers.shape)
        d_readers[:, :, 1] += d_products.mT @ readers.flatten(2, 3)
        return d_readers, d_log_decay[..., None]


class ChannelDecay:
    """A decay for each key channel, which stays inside the sum. Its methods are those of `HeadDecay`.

    To make the sum a matrix product, a decay must be a reader's factor times a writer's. Measured from the chunk's
    start, the writer's would overflow. So each pair measures from the cut that parts it, and both are at most 1.
    """

    def __init__(self, log_decay: Tensor) -> None:
        """From [M,Q,K]. `scores` completes `from_start` and `to_end`."""
        scale, exp_ = exponential(log_decay.device)
        # A product of many decays that are nearly 1 would repeat their rounding, and the total acts again and again.
        self.total = exp_(log_decay.sum(1).mul_(scale))[..., None]
        self.each = exp_(log_decay * scale)

    def _factors(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each size of half: the decay from each writer to the cut, and from the cut through each reader."""
        self.from_start, self.to_end = self.each.clone(), torch.ones_like(self.each)
        for half in half_sizes(self.each.shape[1]):
            (first, from_cut), (to_cut, _) = halves(self.from_start, half), halves(self.to_end, half)
            yield half, to_cut, from_cut
            to_cut *= from_cut[:, :, -1:]
            from_cut *= first[:, :, -1:]

    def _across_cuts(self, readers: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """Those, with the decayed keys [M,pairs,half,K] and the decayed readers [M,pairs,2,half,K]."""
        for half, to_cut, from_cut in self._factors():
            first, second = halves(readers, half)
            later = from_cut.new_empty(*from_cut.shape[:2], 2, *from_cut.shape[2:])
            torch.mul(second.transpose(1, 2), from_cut[:, :, None], out=later)
            yield half, to_cut, from_cut, first[:, 1] * to_cut, later

    def _for_each_head(self, readers: Tensor) -> Tensor:
        members = _by_key_head(self.each, readers).shape[2]
        return readers[:, :, None].expand(-1, -1, members, -1, -1, -1).flatten(0, 2)

    def scores(self, readers: Tensor) -> Tensor:
        readers = self._for_each_head(readers)
        scores = readers.new_zeros(*readers.shape[:3], readers.shape[2])
        scores[:, 0].diagonal(0, 1, 2).copy_((readers[:, 0] * readers[:, 1]).sum(2))
        for half, _, _, earlier, later in self._across_cuts(readers):
            squares(scores, half).transpose(1, 2).copy_((later.flatten(2, 3) @ earlier.mT).unflatten(2, (2, -1)))
        return scores

    def backward(
        self, readers: Tensor, scores: Tensor, d_scores: Tensor, d_readers: Tensor, d_from: Tensor, d_to: Tensor
    ) -> tuple[Tensor, Tensor]:
        own, d_own_token = self._for_each_head(readers), d_scores[:, 0].diagonal(0, 1, 2)[..., None]
        d_readers[:, 0].addcmul_(own[:, 1], d_own_token)
        d_readers[:, 1].addcmul_(own[:, 0], d_own_token)
        d_factors = []
        for half, to_cut, from_cut, earlier, later in self._across_cuts(own):
            d_squares = squares(d_scores, half).transpose(1, 2).flatten(2, 3).contiguous()
            d_earlier, d_later = d_squares.mT @ later.flatten(2, 3), (d_squares @ earlier).view(later.shape)
            d_first, d_second = halves(d_readers, half)
            d_first[:, 1].addcmul_(d_earlier, to_cut)
            d_second.transpose(1, 2).addcmul_(d_later, from_cut[:, :, None])
            d_from_cut = (d_later[:, :, 0] * later[:, :, 0]).addcmul_(d_later[:, :, 1], later[:, :, 1])
            d_factors.append((half, d_earlier.mul_(earlier), d_from_cut))

        # The steps of `_factors` in reverse, on logarithms. In the end a half is one token, and its factor is `each`.
        for half, d_to_cut, d_from_cut in reversed(d_factors):
            (first, second), (to_cut, _) = halves(d_from, half), halves(d_to, half)
            first[:, :, -1] += second.sum(2)
            second[:, :, -1] += to_cut.sum(2)
            second += d_from_cut
            to_cut += d_to_cut
        return _over_heads(d_readers, readers), d_from


def _by_key_head(values: Tensor, readers: Tensor) -> Tensor:
    """[M,...] to [N,G,R,...]."""
    return values.unflatten(0, (*readers.shape[:2], -1))


def _over_heads(values: Tensor, readers: Tensor) -> Tensor:
    """[M,...] to [N,G,...], summed over the heads that share a key head."""
    grouped = _by_key_head(values, readers)
    return grouped.sum(2) if grouped.shape[2] > 1 else grouped[:, :, 0]
