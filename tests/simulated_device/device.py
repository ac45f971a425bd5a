"""The state of the device: its memory, who has touched it, and what went wrong."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import torch

from . import native
from .allocator import Block, CachingAllocator
from .order import Order, Work, caller

#: As bytes, this is NaN in every floating-point dtype.
POISON = 0xFF


@dataclass(eq=False)
class Memory:
    """One allocation, on the device or pinned. Its bytes are on the host either way."""

    storage: torch.UntypedStorage
    block: Block | None = None
    stream: int = 0
    #: The latest work for each stream, kind of access and range of bytes.
    accesses: dict[tuple[int, bool, int, int], Work] = field(default_factory=dict)
    recorded_streams: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Transfer:
    """A copy from or to pinned memory that the host has not waited for."""

    work: Work
    memory: Memory
    span: slice
    #: The bytes that the host must leave there, and those that it may then read, if others.
    meanwhile: torch.Tensor
    afterwards: torch.Tensor | None

    @property
    def bytes(self):
        return bytes_of(self.memory.storage)[self.span]


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def span_of(tensor, memory):
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.itemsize
    start += tensor.untyped_storage().data_ptr() - memory.storage.data_ptr() if memory else 0
    return slice(start, start + (reach + 1) * tensor.itemsize)


def _overlap(one, other):
    return one.start < other.stop and other.start < one.stop


class Device:
    def __init__(self):
        self.order, self.allocator = Order(), CachingAllocator(80 * 2**30)
        #: Both count descriptions, which name the lines of code.
        self.races, self.synchronizations = Counter(), Counter()
        #: Operators by name.
        self.launches = Counter()
        #: Of live pinned blocks, each rounded up to a power of two as PyTorch does.
        self.pinned_bytes = 0
        self.lock = threading.RLock()
        self._memories, self._transfers = {}, []

    def answer(self, name, first, second):
        """What backend.cpp asks."""
        with self.lock:
            self.collect_freed()
            match name:
                case "allocate":
                    return self._allocate(first, second)
                case "pin":
                    self.pinned_bytes += 1 << (first - 1).bit_length()
                    return self._add(first).storage.data_ptr()
                case "is_pinned":
                    return self._pinned_around(first) is not None
                case "record_stream":
                    return first and self._memories[first].recorded_streams.add(second)
                case "synchronize":
                    return self.host_waits("a device's synchronize")
                case "synchronize_event":
                    return self.host_waits("an event's or a stream's synchronize", first)
                case "new_stream":
                    return self.order.new_stream()
                case "record" | "query":
                    return getattr(self.order, name)(first)
                case "wait" | "nanoseconds":
                    return getattr(self.order, name)(first, second)
                case "empty_cache" | "reset_peaks":
                    return getattr(self.allocator, name)()
            return getattr(self.allocator, name)

    def memory_of(self, tensor):
        """None for pageable memory, and for a storage of no bytes."""
        address = tensor.untyped_storage().data_ptr()
        return self._pinned_around(address) if tensor.is_cpu else self._memories.get(address)

    def _pinned_around(self, address):
        """As for CUDA, any address within a pinned block is pinned."""
        for start, memory in list(self._memories.items()):
            if memory.block is None and start <= address < start + memory.storage.nbytes():
                return memory

    def issue(self, name):
        with self.lock:
            self.collect_freed()
            self.launches[name] += 1
            return self.order.issue(native.library().current_stream(), name)

    def access(self, work, tensor, writes):
        if not tensor.numel():
            return
        span = span_of(tensor, memory := self.memory_of(tensor))
        if memory is None or span.stop > memory.storage.nbytes():
            raise RuntimeError(f"An illegal memory access in {work.name}: the storage is too small")
        with self.lock:
            for (stream, wrote, *theirs), other in memory.accesses.items():
                is_conflict = stream != work.stream and (wrote or writes)
                if is_conflict and _overlap(span, slice(*theirs)):
                    self._require(other, work.stream, work.name)
            memory.accesses[work.stream, writes, span.start, span.stop] = work

    def host_waits(self, cause, event=None):
        with self.lock:
            self.count_synchronization(cause)
            self.order.host_waits(event)
            self._reveal(self._transfers)
            self._transfers = [t for t in self._transfers if not self.order.is_done(t.work)]
            self._hide(self._transfers)

    def count_synchronization(self, cause):
        self.synchronizations[f"{cause} at {caller()}"] += 1

    def transfer(self, work, pinned, writes, copy):
        """Run `copy()`. The host finds poison in what it writes, until it has waited for it."""
        self.access(work, pinned, writes)
        span = span_of(pinned, memory := self.memory_of(pinned))
        with self.lock:
            earlier = [each for each in self._transfers if each.memory is memory]
            self._reveal(earlier)
            copy()
            values = bytes_of(memory.storage)[span].clone()
            self._transfers.append(Transfer(work, memory, span, values, values if writes else None))
            self._hide([*earlier, self._transfers[-1]])

    def collect_freed(self):
        while address := native.library().next_freed():
            memory = self._memories.pop(address)
            if memory.block is None:  # PyTorch keeps a pinned block until its copies are done
                self.pinned_bytes -= 1 << (memory.storage.nbytes() - 1).bit_length()
                continue
            for work in memory.accesses.values():
                if work.stream not in memory.recorded_streams:
                    self._require(work, memory.stream, "the reuse of freed memory")
            self.allocator.give_back(memory.block)

    def _allocate(self, nbytes, stream):
        retries = self.allocator.retries
        block = self.allocator.take(nbytes, stream)
        if self.allocator.retries > retries:
            self.count_synchronization("a full allocator")
        if block is None:
            return 0
        memory = self._add(nbytes)
        memory.block, memory.stream = block, stream
        # Whatever that stream has been given so far may still use these bytes.
        memory.accesses[stream, True, 0, nbytes] = self.order.latest(stream, "their last owner")
        return memory.storage.data_ptr()

    def _add(self, nbytes):
        storage = torch.full((nbytes,), POISON, dtype=torch.uint8, device="cpu").untyped_storage()
        memory = self._memories[storage.data_ptr()] = Memory(storage)
        return memory

    def _require(self, work, stream, name):
        if not self.order.precedes(work, stream):
            earlier = f"{work.name} on stream {work.stream}"
            self.races[f"{name} on stream {stream} may overtake {earlier}, at {caller()}"] += 1

    def _reveal(self, transfers):
        for each in transfers:
            if not torch.equal(each.bytes, each.meanwhile):
                self.races[f"the host wrote to pinned memory under a copy, before {caller()}"] += 1
        for each in transfers:
            if each.afterwards is not None:
                each.bytes.copy_(each.afterwards)

    @staticmethod
    def _hide(transfers):
        for each in transfers:
            if each.afterwards is not None:
                each.bytes.fill_(POISON)
        for each in transfers:
            each.meanwhile = each.bytes.clone()


device = Device()
