"""The policy of CUDA's caching allocator with its default settings. It holds no memory."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass, field

MIB = 2**20


@dataclass(order=True)
class Block:
    size: int
    address: int
    pool: list = field(compare=False, repr=False)
    is_free: bool = field(default=True, compare=False)
    #: Its neighbours in the same segment.
    before: "Block | None" = field(default=None, compare=False, repr=False)
    after: "Block | None" = field(default=None, compare=False, repr=False)


def _round_up(size, unit):
    return -(-size // unit) * unit


class CachingAllocator:
    """Best fit among the free blocks of one stream, which are cut from reserved segments.

    Every size in the policy is divided by `shrink`, so that a small model fragments the device
    as one that is `shrink` times larger would.
    """

    def __init__(self, capacity, shrink=1):
        self.capacity, self.shrink = capacity, shrink
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        #: How often it was full and gave its cache back, which makes a GPU synchronize.
        self.retries = 0
        self._pools, self._next_address = defaultdict(list), 0

    def take(self, nbytes, stream=0):
        """A block, or None if the device is out of memory."""
        grain, mib = max(512 // self.shrink, 1), MIB // self.shrink
        size = _round_up(nbytes, grain)
        is_small = size <= mib
        pool = self._pools[stream, is_small]
        place = bisect_left(pool, Block(size, -1, pool))
        if place < len(pool):
            block = pool.pop(place)
        else:
            is_medium = not is_small and size < 10 * mib
            block = self._reserve(20 * mib if is_medium else _round_up(size, 2 * mib), pool)
            if block is None:
                return None
        if block.size - size >= (grain if is_small else mib + 1):
            rest = Block(block.size - size, block.address + size, pool, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(pool, rest)
        block.is_free = False
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def give_back(self, block):
        self.allocated -= block.size
        block.is_free = True
        if block.after and block.after.is_free:
            block.pool.remove(block.after)
            self._join_with_next(block)
        if block.before and block.before.is_free:
            block = block.before
            block.pool.remove(block)
            self._join_with_next(block)
        insort(block.pool, block)

    def empty_cache(self):
        """Only a segment that is free as a whole can go."""
        for pool in self._pools.values():
            for block in [block for block in pool if not (block.before or block.after)]:
                pool.remove(block)
                self.reserved -= block.size

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _reserve(self, size, pool):
        if self.reserved + size > self.capacity:
            self.retries += 1
            self.empty_cache()
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._next_address += size
        return Block(size, self._next_address - size, pool)

    @staticmethod
    def _join_with_next(block):
        block.size, block.after = block.size + block.after.size, block.after.after
        if block.after:
            block.after.before = block
