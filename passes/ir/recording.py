"""What a call of the model did, piece by piece. Step graphs are built from this."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from cachetools import LRUCache

from .modules import traced_module, units_around
from .partition import GraphPair
from .plan import Plan
from .region import Operators, Program, Region

# A budget's search makes a program for each set of units that it tries to recompute.
_MOST_PROGRAMS = 24


@dataclass(eq=False)
class Captured:
    """One of Dynamo's graphs, traced. It serves every block whose guards pass."""

    graphs: GraphPair
    #: Owns the constants that the graphs refer to.
    constants: Any
    operators: Operators
    is_compiled: bool = False
    #: The results that are expected to get no gradient.
    likely_absent: frozenset[int] = frozenset()
    #: How many ranks share its positions, or why they could not.
    ranks: int = 1
    unshared: str = ""
    programs: LRUCache[Hashable, Program] = field(default_factory=lambda: LRUCache(_MOST_PROGRAMS))
    outgrown: frozenset[int] = frozenset()


@dataclass(eq=False)
class Site:
    """A captured graph with the weights of one place in the model, by input position."""

    captured: Captured
    names: Mapping[int, str]

    @cached_property
    def module(self) -> str:
        return traced_module(self.captured.graphs.forward, self.names)

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(self.names.values())


@dataclass(frozen=True)
class GraphCall:
    """One run of a captured graph's forward or backward."""

    site: Site
    is_backward: bool = False
    absent: frozenset[int] = frozenset()
    unwanted: frozenset[int] = frozenset()
    #: Weights with gradients from other code too. Autograd sums those before their reduce.
    shared: frozenset[str] = frozenset()
    #: Under an eager checkpoint, which needs the same tensors saved by forward and by recompute.
    is_checkpointed: bool = False
    #: The tables that were traced for few indices, and have since been given many.
    outgrown: frozenset[int] = frozenset()
    #: The value of each symbolic size, after its position among the inputs.
    sizes: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    #: Why Python runs after it. Empty if the graph is the whole call.
    then: str = field(default="", compare=False)

    @property
    def weights(self) -> tuple[str, ...]:
        return self.site.weights

    def is_offloaded_by(self, plan: Plan) -> bool:
        """A graph that is the whole call has nothing to hide the copies behind."""
        is_able = self.then and self.site.captured.graphs.backward and not self.is_checkpointed
        units = plan.offloading_activations
        return bool(is_able and units and units_around(self.site.module, units))


@dataclass(frozen=True)
class EagerRead:
    """Eager code that reads these weights, until the next piece begins."""

    weights: tuple[str, ...]
    reason: str = field(default="", compare=False)


@dataclass(frozen=True)
class SummedGradients:
    """Autograd has summed these gradients of a unit."""

    unit: str
    weights: tuple[str, ...]


Piece = GraphCall | EagerRead | SummedGradients


def undone_pieces(forward: Sequence[Piece], backward: Sequence[Piece]) -> list[int]:
    """For each piece of backward, the index of forward's piece that it has come back to."""
    found, latest = [], len(forward) - 1
    for piece in backward:
        weights = set(piece.weights)
        if not isinstance(piece, SummedGradients):
            earlier = range(latest, -1, -1)
            latest = next(
                (i for i in earlier if not weights.isdisjoint(forward[i].weights)), latest
            )
        found.append(latest)
    return found


class Compute(NamedTuple):
    """What a compute node of a step graph does with weights. The executor knows the node by it."""

    kind: str
    #: The weights that it reads, and those whose unsharded gradients it hands to a reduce.
    reads: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()
    #: For an exchange of tokens, and for the vote before them: the unit with the experts.
    experts: str = ""
    #: For a lookup of rows, or their gradients: the weight.
    table: str = ""


REGION, EAGER, COLLECT, BETWEEN = "region", "eager", "collect", "between"
EXCHANGE, VOTE, LOOKUP = "exchange", "vote", "lookup"


@dataclass(frozen=True)
class Stop:
    """A compute node's place in the call."""

    compute: Compute
    #: The index of its piece, and the unit under which it is shown.
    piece: int
    unit: str
    #: For a part of a captured graph: that graph, and the region with its number.
    call: GraphCall | None = None
    program: Program | None = None
    number: int = 0
    region: Region | None = None

    @property
    def is_between(self) -> bool:
        """Whether it is only the Python between two pieces, which announces nothing."""
        return self.compute.kind == BETWEEN


def path_of(pieces: Sequence[Piece]) -> tuple[Any, ...]:
    """The way that a call took through the weights, whatever its shapes and traces."""
    return tuple((type(piece), piece.weights) for piece in pieces)


class Others(NamedTuple):
    """The other sharded models on the device."""

    nbytes: int = 0
    #: What they need of the pool of buffers, which models on the same ranks share.
    pool: int = 0
    #: Whether each has been called, so that its activations count.
    are_known: bool = True


class Beside(NamedTuple):
    """The same model's other calls in the step."""

    #: Those of this call's kind that have run: how many of it they amount to, and their bytes.
    waiting: float = 0
    alike: int = 0
    #: The bytes of those of other kinds, whether they have run or are expected.
    unlike: int = 0
    #: The most that one of those needs on top of that, while this one waits for its backward.
    passing: int = 0


@dataclass(frozen=True)
class Conditions:
    """What memory depends on beside the plan and the graphs."""

    trainable: frozenset[str]
    optimizer_slots: int = 2
    #: Gradients of an earlier backward exist from the start, as in accumulation.
    has_gradients: bool = False
    #: Unsharded gradients of earlier microbatches wait for their reduce.
    has_unsharded_gradients: bool = False
    device_type: str = "cpu"
    #: How many calls like this one hold their activations for one backward.
    forwards: float = 1
    beside: Beside = Beside()  # noqa: RUF009
    #: The bytes of the trainable parameters that are ignored, and so have unsharded state.
    ignored: int = 0
    others: Others = Others()  # noqa: RUF009
    #: What earlier steps have needed on the device beyond their prediction.
    unforeseen: int = 0
    #: Whether a cross entropy of the largest output follows the call.
    has_outside_loss: bool = False

    @property
    def may_have_gradients(self) -> bool:
        """Whether this call's backward may find some, of a microbatch or of another call."""
        return self.has_gradients or self.forwards > 1 or self.beside.unlike > 0

    @property
    def alone(self) -> Conditions:
        """As if the step had only this call, and the device only this model."""
        return replace(self, forwards=1, beside=Beside(), others=Others(), unforeseen=0)


@dataclass
class Outside:
    """Bytes of the tensors outside the regions, as measured in a forward call.

    Each list has an entry for each moment: 2i is the code before piece i, and 2i + 1 is the piece.
    """

    #: The most that is alive during the moment.
    peaks: list[int] = field(default_factory=lambda: [0])
    #: What is alive when backward comes to undo it, and what that may need for a while.
    held: list[int] = field(default_factory=lambda: [0])
    temporary: list[int] = field(default_factory=lambda: [0])
    #: Inputs, buffers and outputs, which outlast backward.
    lasting: int = 0
    #: What a plan that defers outputs saves of that. The lists count them at their full size.
    deferrable: int = 0
    #: What a loss on lazy logits needs after the call, and the operators that made them instead.
    for_the_loss: int = 0
    logits_made_by: list[str] = field(default_factory=list)
    #: The elements of the largest tensor that the call returned.
    largest_output: int = 0
    #: For a piece's moment: the inputs that need a gradient and that only it has kept alive.
    private_inputs: dict[int, int] = field(default_factory=dict)
    #: Whether eager operators were watched. If not, only the graphs' inputs and results count.
    has_eager: bool = False


@dataclass(eq=False)
class Recording:
    conditions: Conditions
    #: The same for calls that are likely to take the same path.
    kind: Hashable = None
    #: The dimensions of all the tensors that the call was given.
    shapes: tuple[int, ...] = ()
    is_training: bool = False
    pieces: list[Piece] = field(default_factory=list)
    outside: Outside = field(default_factory=Outside)
    #: Why Python runs before the first piece.
    opening: str = ""
    #: Weights that eager code read, with the reason if it is known for that weight.
    eager_reads: dict[str, str] = field(default_factory=dict)
    has_new_graphs: bool = False
    has_backward_inside: bool = False
    #: A call on fake tensors ended early, where the model needed values.
    has_stopped: bool = False

    @property
    def weights(self) -> list[str]:
        """In the order of their reads."""
        return [name for piece in self.pieces for name in piece.weights]

    @property
    def is_one_graph(self) -> bool:
        only = self.pieces[0] if len(self.pieces) == 1 else None
        return isinstance(only, GraphCall) and not only.then

    @property
    def sizes(self) -> tuple[int, ...]:
        """All that memory grows with."""
        calls = (piece for piece in self.pieces if isinstance(piece, GraphCall))
        symbolic = [size for call in calls for _, size in call.sizes]
        return (*symbolic, *(() if self.is_one_graph else self.shapes))


def covers(larger: Sequence[int], smaller: Sequence[int]) -> bool:
    return len(larger) == len(smaller) and all(map(int.__ge__, larger, smaller))
