"""The passes and the verifier, on small graphs with no process group."""

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from shardpass.passes import verify
from shardpass.passes.errors import VerificationError
from shardpass.passes.ir import ops
from shardpass.passes.ir.partition import partition
from shardpass.passes.ir.plan import Context, Plan, Unit, UnitOptions, Weight
from shardpass.passes.pipeline import PIPELINE, bind, run_passes
from shardpass.passes.transforms.prune import prune_backward

aten = torch.ops.aten
UNITS = "abcd"
NAMES = {1 + i: f"{UNITS[i // 2]}.{('weight', 'bias')[i % 2]}" for i in range(8)}


def layers(x, *weights):
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        x = torch.nn.functional.linear(x, weight, bias).tanh()
    return [x]


def halves_of(function=layers, frozen=()):
    """A function of one input and four layers' weights, traced and partitioned."""
    tangents = []

    def joint(*args):
        results = function(*args)
        tangents.extend(torch.empty_like(result) for result in results)
        sources = [arg for arg in args if arg.requires_grad]
        grads = iter(torch.autograd.grad(results, sources, tangents, allow_unused=True))
        return results, [next(grads) if arg.requires_grad else None for arg in args]

    weights = [
        torch.zeros((3, 3) if "weight" in name else 3, requires_grad=name[0] not in frozen)
        for name in NAMES.values()
    ]
    graph = make_fx(joint, tracing_mode="fake")(torch.zeros(2, 3), *weights).graph
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta.update(input=index, **({"weight": index} if index else {}))
    for index, node in enumerate(ops.find(graph, aten.empty_like.default)):
        node.meta["tangent"] = index
    return partition(graph)


def graphs(function=layers, frozen=()):
    halves = halves_of(function, frozen)
    return bind(halves.forward, NAMES), bind(halves.backward, NAMES, is_backward=True)


def context(is_backward=False, kept=(), **options):
    def unit(name):
        shapes = {"weight": (3, 3), "bias": (3,)}
        weights = (Weight(f"{name}.{key}", shape, torch.float32) for key, shape in shapes.items())
        return Unit(name, tuple(weights), UnitOptions(**options))

    return Context(Plan(tuple(map(unit, UNITS)), 2), is_backward, frozenset(kept))


def scheduled(function=layers, frozen=(), **settings):
    forward, backward = graphs(function, frozen)
    run_passes(forward, context(**settings))
    run_passes(backward, context(is_backward=True, **settings))
    verify.verify_pair(forward, backward)
    return forward, backward


def schedule(graph, *targets):
    return " ".join(
        f"{node.target.__name__}:{ops.unit_of(node)}" for node in ops.find(graph, *targets)
    )


@pytest.mark.parametrize(
    ("prefetch", "expected"),
    [
        (0, "Ga Wa Fa Gb Wb Fb Gc Wc Fc Gd Wd Fd"),
        (1, "Ga Wa Gb Fa Wb Gc Fb Wc Gd Fc Wd Fd"),
        (2, "Ga Wa Gb Gc Fa Wb Gd Fb Wc Fc Wd Fd"),
    ],
)
def test_gathers_start_as_far_ahead_as_prefetch_says(prefetch, expected):
    for letter, name in {"G": "all_gather:", "W": "wait:", "F": "free:"}.items():
        expected = expected.replace(letter, name)
    assert schedule(scheduled(prefetch=prefetch)[0], *ops.ALL) == expected


def test_backward_gathers_only_what_it_reads():
    _, backward = scheduled()
    gathered = [ops.names_of(node) for node in ops.find(backward, ops.all_gather)]
    assert gathered == [("d.weight",), ("c.weight",), ("b.weight",)]


def test_a_reduce_is_waited_for_when_the_next_is_ready():
    _, backward = scheduled()
    nodes = [
        n for n in ops.find(backward, *ops.ALL) if ops.start_of(n).target is ops.reduce_scatter
    ]
    assert [n.target for n in nodes] == [ops.reduce_scatter, ops.wait] * 3 + [
        ops.reduce_scatter,
        ops.wait_later,
    ]
    assert all(wait.next is start for wait, start in zip(nodes[1::2], nodes[2::2], strict=False))


def test_frozen_units_are_freed_but_not_reduced():
    _, backward = scheduled(frozen="bd")
    assert schedule(backward, ops.reduce_scatter) == "reduce_scatter:c reduce_scatter:a"
    assert schedule(backward, ops.free) == "free:d free:c free:b"


def test_a_kept_unit_is_not_gathered_again():
    forward, backward = scheduled(kept="c")
    assert schedule(forward, *ops.RELEASES) == "free:a free:b keep:c free:d"
    assert schedule(backward, *ops.GATHERS) == "all_gather:d reclaim:c all_gather:b"


def late_view(x, *weights):
    row = aten._unsafe_view(weights[0].split(1)[1], [3])
    return [layers(x, *weights)[0] * row]


def test_a_view_keeps_its_unit_until_its_last_use():
    forward, _ = scheduled(late_view)
    assert schedule(forward, ops.free) == "free:b free:c free:d free:a"


def test_casts_of_weights_are_made_again_instead_of_saved():
    forward, backward = scheduled(lambda x, *ws: layers(x.double(), *(w.double() for w in ws)))
    assert all(value.meta["val"].shape == (2, 3) for value in forward.output_node().args[0])
    assert len(ops.find(backward, ops.all_gather)) == 3


def two_heads(x, *weights):
    (hidden,) = layers(x, *weights[:4])
    return layers(hidden, *weights[4:6]) + layers(hidden, *weights[6:])


def test_an_unused_output_costs_nothing_and_gives_no_gradient():
    _, backward = graphs(two_heads)
    prune_backward(backward, absent={1}, unwanted=())
    run_passes(backward, context(is_backward=True))
    assert {ops.unit_of(node) for node in ops.find(backward, *ops.STARTS)} == {"a", "b", "c"}
    (unused,) = [n for n in backward.nodes if n.op == "placeholder" and n.meta.get("tangent") == 1]
    assert not unused.users


def first(graph, target):
    return ops.find(graph, target)[0]


def free_before_a_view_is_used(graph):
    first(graph, aten.t.default).append(first(graph, ops.free))


def never_free(graph):
    graph.erase_node(first(graph, ops.free))


def free_twice(graph):
    with graph.inserting_after(first(graph, ops.free)):
        graph.node_copy(first(graph, ops.free))


def use_before_the_wait(graph):
    first(graph, ops.free).prepend(first(graph, ops.wait))


def gather_for_nothing(graph):
    with graph.inserting_before(graph.output_node()):
        graph.node_copy(first(graph, ops.all_gather))


def never_wait_for_a_reduce(graph):
    graph.erase_node(first(graph, ops.wait_later))


def reduce_twice(graph):
    with graph.inserting_before(graph.output_node()):
        again = graph.node_copy(first(graph, ops.reduce_scatter))
        ops.insert(graph, ops.wait, "d", again)


def never_reduce(graph):
    handle = ops.start_of(first(graph, ops.wait_later))
    never_wait_for_a_reduce(graph)
    graph.erase_node(handle)


def gather_all_at_once(graph):
    for handle in ops.find(graph, ops.all_gather)[1:]:
        first(graph, ops.wait).prepend(handle)


@pytest.mark.parametrize(
    ("damage", "is_backward", "complaint"),
    [
        (free_before_a_view_is_used, False, "or a view of it, after free_a"),
        (never_free, False, "freed 0 times"),
        (free_twice, False, "freed 2 times"),
        (use_before_the_wait, False, "before it exists"),
        (gather_for_nothing, False, "gathered 2 times.*nothing reads"),
        (gather_all_at_once, False, "in flight"),
        (never_wait_for_a_reduce, True, "waited on 0 times"),
        (reduce_twice, True, "reduced 2 times"),
        (never_reduce, True, "reduced 0 times"),
    ],
)
def test_the_verifier_notices_a_faulty_pass(monkeypatch, damage, is_backward, complaint):
    faulty = PIPELINE[-1]._replace(run=lambda graph, context: damage(graph), provides=())
    monkeypatch.setattr("shardpass.passes.pipeline.PIPELINE", [*PIPELINE, faulty])
    with pytest.raises(VerificationError, match=complaint):
        run_passes(graphs()[is_backward], context(is_backward))


def test_the_verifier_sees_forward_and_backward_together():
    forward, backward = scheduled()
    with pytest.raises(VerificationError, match=r"reclaims c\.weight"):
        verify.verify_pair(forward, scheduled(kept="c")[1])
    output: fx.Node = forward.output_node()
    output.args = ((*output.args[0], first(forward, aten.t.default)),)
    with pytest.raises(VerificationError, match=r"whole of a\.weight out of forward"):
        verify.verify_pair(forward, backward)
