"""The passes and the verifier, on small graphs with no process group."""

from dataclasses import replace

import pytest
import torch
from small_graphs import COMMUNICATION, NAMES, layers, plan_of, recording_of, schedule, step_of

from shardpass import ShardpassError, ir
from shardpass.errors import VerificationError
from shardpass.passes import ops
from shardpass.passes.ir.aliasing import memory_roots
from shardpass.passes.ir.recording import EagerRead
from shardpass.passes.step import likely_backward
from shardpass.reporting.folding import folded
from shardpass.reporting.lines import Line

aten = torch.ops.aten


def scheduled(function=layers, frozen=(), absent=(), reshard_after_forward=True, **options):
    plan = plan_of(reshard_after_forward=reshard_after_forward, **options)
    return step_of(recording_of(function, frozen, absent), plan).graphs


def regions(graph):
    return [ops.stop_of(node).region for node in graph.find_nodes(op="call_module")]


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
    assert schedule(scheduled(prefetch=prefetch)[0], *COMMUNICATION) == expected


@pytest.mark.parametrize("prefetch", [None, 1])
def test_a_unit_of_next_to_no_size_does_not_end_the_overlap(prefetch):
    plan = plan_of(prefetch=prefetch)
    units = [
        replace(u, weights=tuple(replace(w, shape=(3000, 3)) for w in u.weights))
        if u.name != "c"
        else u
        for u in plan.units
    ]
    forward, backward = step_of(recording_of(), replace(plan, units=tuple(units))).graphs
    assert ("all_gather:c all_gather:d" in schedule(forward, *COMMUNICATION)) == (prefetch is None)
    order = schedule(backward, *COMMUNICATION).split()
    assert (order.index("free:b") < order.index("reduce_scatter:c")) == (prefetch is None)


def test_each_region_reads_one_layer_and_says_so():
    forward, _ = scheduled()
    assert [ir.units_of(node) for node in forward.find_nodes(op="call_module")] == [
        (u,) for u in "abcd"
    ]
    assert {ir.units_of(node) for node in ops.find(forward, *COMMUNICATION)} == {
        (u,) for u in "abcd"
    }
    assert ir.units_of(forward.output_node()) == ()


def test_backward_gathers_only_what_it_reads():
    _, backward = scheduled()
    gathered = [ir.weights_of(node) for node in ops.find(backward, ops.all_gather)]
    assert gathered == [("d.weight",), ("c.weight",), ("b.weight",)]


def test_a_reduce_is_waited_for_when_the_next_is_ready():
    _, backward = scheduled()
    nodes = [
        n
        for n in ops.find(backward, *COMMUNICATION)
        if ops.start_of(n).target is ops.reduce_scatter
    ]
    assert [n.target for n in nodes] == [ops.reduce_scatter, ops.wait] * 4
    for wait, start in zip(nodes[1::2], nodes[2::2], strict=False):
        assert wait.next is start and start.next.target is ops.accumulate_grad


def test_frozen_units_are_freed_but_not_reduced():
    _, backward = scheduled(frozen="bd")
    assert schedule(backward, ops.reduce_scatter) == "reduce_scatter:c reduce_scatter:a"
    assert schedule(backward, ops.free) == "free:d free:c free:b"


def test_the_unit_that_backward_needs_first_is_not_gathered_again():
    forward, backward = scheduled(reshard_after_forward=None)
    assert schedule(forward, *ops.RELEASES) == "free:a free:b free:c keep:d"
    assert schedule(backward, *ops.GATHERS) == "reclaim:d all_gather:c all_gather:b"


def late_view(x, *weights):
    row = aten._unsafe_view(weights[0].split(1)[1], [3])
    return [layers(x, *weights)[0] * row]


def views_in_two_regions(x, *weights):
    transposed = weights[0].t()
    x = layers(x, *weights[2:6])[0]
    row = transposed[1]
    return [layers(x, *weights[6:])[0] * row]


def test_a_view_of_a_view_is_made_again_in_a_third_region():
    forward, _ = scheduled(views_in_two_regions)
    last = regions(forward)[-1]
    assert [node.target for node in last.nodes[-3:-1]] == [aten.t.default, aten.select.int]
    assert 1 in last.reads


def test_a_view_keeps_its_unit_until_its_last_use_and_stays_in_its_region():
    forward, _ = scheduled(late_view)
    assert schedule(forward, ops.free) == "free:b free:c free:a free:d"
    roots = memory_roots(regions(forward)[0].nodes[0].graph)
    assert not any("weight" in roots[n].meta for region in regions(forward) for n in region.outputs)


def test_casts_of_weights_are_made_again_instead_of_saved():
    forward, backward = scheduled(lambda x, *ws: layers(x.double(), *(w.double() for w in ws)))
    returned = regions(forward)[0].nodes[0].graph.output_node().args[0]
    assert all(value.meta["val"].shape == (2, 3) for value in returned)
    assert len(ops.find(backward, ops.all_gather)) == 3


def two_heads(x, *weights):
    (hidden,) = layers(x, *weights[:4])
    return layers(hidden, *weights[4:6]) + layers(hidden, *weights[6:])


def test_an_unused_output_costs_nothing_and_gives_no_gradient():
    _, backward = scheduled(two_heads, absent={1})
    assert {ops.unit_of(node) for node in ops.find(backward, *ops.GATHERS, ops.reduce_scatter)} == {
        "a",
        "b",
        "c",
    }
    assert all(n.meta.get("tangent") != 1 for region in regions(backward) for n in region.inputs)


def test_two_forwards_get_a_reduce_each():
    recording, plan = recording_of(), plan_of()
    step = step_of(recording, plan, backward=likely_backward(recording, plan) * 2)
    assert [ops.unit_of(n) for n in ops.find(step.backward, ops.reduce_scatter)] == [*"dcbadcba"]


@pytest.mark.parametrize(("order", "gathers"), [("abab", "ab"), ("abca", "abca")])
def test_eager_code_holds_a_unit_across_one_other_but_not_across_two(order, gathers):
    reads = [EagerRead(tuple(n for n in NAMES.values() if n[0] == unit), "why") for unit in order]
    recording = replace(recording_of(), pieces=reads, is_training=False, opening="why")
    forward = step_of(recording, plan_of()).forward
    assert "".join(map(ops.unit_of, ops.find(forward, ops.all_gather))) == gathers


def first(graph, target):
    return ops.find(graph, target)[0]


def last_wait(graph):
    return ops.users(ops.find(graph, ops.reduce_scatter)[-1], ops.wait)[0]


def free_before_the_reader(graph):
    first(graph, ops.wait).append(first(graph, ops.free))


def free_before_a_reader_of_the_users(graph):
    with graph.inserting_after(first(graph, ops.wait)):
        view = graph.call_function(dict.copy, (first(graph, ops.wait),))
    with graph.inserting_after(first(graph, ops.free)):
        graph.call_function(print, (view,))


def never_free(graph):
    graph.erase_node(first(graph, ops.free))


def free_twice(graph):
    with graph.inserting_after(first(graph, ops.free)):
        graph.node_copy(first(graph, ops.free))


def free_the_wait(graph):
    first(graph, ops.free).args = (first(graph, ops.wait),)


def use_before_the_wait(graph):
    first(graph, ops.free).prepend(first(graph, ops.wait))


def gather_too_little(graph):
    first(graph, ops.all_gather).update_arg(1, ("a.bias",))


def gather_a_stranger(graph):
    first(graph, ops.all_gather).update_arg(0, "b")


def gather_for_nothing(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(ops.wait, (graph.node_copy(first(graph, ops.all_gather)),))


def drop_a_region(graph):
    graph.erase_node(graph.find_nodes(op="call_module")[1])


def never_wait_for_a_reduce(graph):
    graph.erase_node(last_wait(graph))


def reduce_twice(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(ops.wait, (graph.node_copy(first(graph, ops.reduce_scatter)),))


def never_reduce(graph):
    handle = ops.start_of(last_wait(graph))
    never_wait_for_a_reduce(graph)
    graph.erase_node(handle)


def reduce_all_at_once(graph):
    graph.output_node().prepend(next(iter(first(graph, ops.reduce_scatter).users)))


def skip_the_replicas(graph):
    graph.erase_node(*first(graph, ops.all_reduce).users)
    graph.erase_node(first(graph, ops.all_reduce))


def never_accumulate(graph):
    graph.erase_node(first(graph, ops.accumulate_grad))


def accumulate_before_the_wait(graph):
    first(graph, ops.all_reduce).append(first(graph, ops.accumulate_grad))


def setting(target, **keywords):
    def damage(graph):
        node = first(graph, target) if target else graph.find_nodes(op="call_module")[0]
        node.kwargs = {**node.kwargs, **keywords}

    return damage


@pytest.mark.parametrize(
    ("damage", "phase", "complaint"),
    [
        (free_before_the_reader, "forward", "after their last reader: run_a reads unit 'a' after"),
        (free_before_a_reader_of_the_users, "forward", "reads unit 'a' after free_a"),
        (never_free, "forward", "freed 0 times"),
        (free_twice, "forward", "freed 2 times"),
        (free_the_wait, "forward", "does not take the node that started"),
        (use_before_the_wait, "forward", "before it exists"),
        (gather_too_little, "forward", r"reads a\.weight without a gather"),
        (gather_a_stranger, "forward", "weights of that unit"),
        (gather_for_nothing, "forward", "nothing reads"),
        (drop_a_region, "forward", "moved, added or removed"),
        (never_wait_for_a_reduce, "backward", "waited on 0 times"),
        (reduce_twice, "backward", "reduced 2 times"),
        (never_reduce, "backward", "reduced 0 times"),
        (reduce_all_at_once, "backward", "starts before reduce_scatter_d is waited on"),
        (skip_the_replicas, "backward", "not averaged across replicas"),
        (never_accumulate, "backward", "does not reach its parameter"),
        (accumulate_before_the_wait, "backward", "does not follow the wait"),
        (setting(ops.all_gather, sum_in=torch.half), "forward", "takes only cast_to, from_host"),
        (setting(ops.all_gather, cast_to="bf16"), "forward", "which is no dtype"),
        (setting(ops.all_gather, cast_to=torch.int8), "forward", "no floating-point dtype"),
        (setting(ops.all_gather, from_host=True), "forward", "cannot change from_host"),
        (setting(ops.reduce_scatter, to_host=True), "backward", "cannot change to_host"),
        (setting(ops.wait, timeout=3), "forward", "has timeout=, and takes only arguments"),
        (setting(None, training=False), "forward", "has training="),
    ],
)
def test_the_verifier_names_a_faulty_pass_and_the_rule(damage, phase, complaint):
    def faulty(graph, context):
        if context.phase == phase:
            damage(graph)

    with pytest.raises(VerificationError, match=f"The pass faulty .* {phase} .*{complaint}"):
        step_of(recording_of(), plan_of(replicas=2), [faulty])


def test_a_pass_that_raises_is_named():
    with pytest.raises(ShardpassError, match="The pass <lambda> raised ZeroDivisionError"):
        step_of(recording_of(), plan_of(), [lambda graph, context: 1 / 0])


def fold(*names):
    return [line.text for line in folded([Line(f"{name}: mm", name) for name in names])]


def test_only_blocks_that_follow_each_other_evenly_fold():
    assert fold(*(f"h.{n}" for n in range(9))) == ["h.0: mm", "... h 1 to 8: the same"]
    assert fold("0", "1", "2", "3") == ["0: mm", "... blocks 1 to 3: the same"]
    gap = fold(*(f"h.{n}" for n in (0, 1, 2, 4, 5, 6)))
    assert gap == ["h.0: mm", "... h 1 to 2: the same", "h.4: mm", "... h 5 to 6: the same"]
    assert fold("a.0", "b.1", "a.2") == ["a.0: mm", "b.1: mm", "a.2: mm"]
