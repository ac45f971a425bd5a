"""Expert tracing alone, on random code between the grouped matmuls. Two threads are the ranks.

Capture has to refuse a program, or else give what each rank would compute with all the experts.
"""

import operator
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from grammar import Writer, assert_alike, assert_same_gradients, module_with, seeds
from lone_passes import captured, run_graph, stand_ins
from torch import fx, nn

from shardpass.capture.expert_tracing import CannotSendTokens
from shardpass.capture.experts import send_tokens
from shardpass.capture.trace import trace
from shardpass.passes.ir.experts import is_exchange
from shardpass.passes.ir.plan import Plan, Unit, Weight
from shardpass.runtime.tokens import Tokens

RANKS, WIDTH = 2, 8

ROW_WISE = [
    "{new} = F.silu({a})",
    "{new} = {a} * {b}.sigmoid()",
    "{new} = {a} * scores[:, None]",
    "{new} = {a} + self.bias[ids]",
    "{new} = {a} * self.gain",
    "{new} = {a}.float().tanh().to({a}.dtype)",
    "{new} = F.rms_norm({a}, [16], self.gain)",
    "{new} = {a}.softmax(-1)",
    "{new} = {a} / {a}.norm(dim=-1, keepdim=True)",
    "{new} = {a} * {a}.square().mean(-1, keepdim=True).rsqrt()",
    "{new} = torch.cat([{a}[:, 8:], {b}[:, :8]], -1)",
    "{new} = torch.stack([{a}[:, ::2], {b}[:, 1::2]], -1).flatten(1)",
    "{new} = {a}.view(-1, 4, 4).transpose(1, 2).reshape(-1, 16)",
    "{new} = {a}.view({a}.shape[0], 2, 8).softmax(1).flatten(1)",
    "{new} = halving({a})",
    "{new} = ({a} + 0.1).relu_()",
    "{a}.mul_(0.5)",
    "{a}[:, :2] *= 2",
]
ACROSS = [
    "{new} = {a} - 0.5 * {b}.mean(0)",
    "{new} = {a} * {b}.mean().cos()",
    "{new} = {a}.softmax(0)",
    "{new} = {a}.cumsum(0)",
    "{new} = {a}.roll(1, 0)",
    "{new} = torch.cat([{a}[1:], {a}[:1]])",
    "{new} = {a}.t().reshape({a}.shape)",
    "{new} = {a} * 8 / {a}.shape[0]",
    "{new} = {a} * 99 / {a}.numel()",
    "{new} = {a} * torch.arange({a}.shape[0])[:, None].cos().to({a})",
    "{new} = {a} * ids[:, None]",
    "{new} = {a} * ends[0]",
    "{new} = {a} + 9 * up.mean()",
    "{new} = {a} + up.reshape(1, -1)[:, :16]",
    "{new} = {a} + up[-1, 0]",
    "{new} = {a} + self.bias[0]",
    "{new} = {a} * x.mean()",
    "{new} = centring({a})",
    "{new} = F.dropout({a}, 0.25)",
    "scores.mul_(0.5)",
    "{a}[0] = 0",
]


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Centring(Halving):
    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


# Capture refuses a Function that it sees, so these hide theirs until it is traced.
@torch.compiler.allow_in_graph
def halving(x):
    return Halving.apply(x)


@torch.compiler.allow_in_graph
def centring(x):
    return Centring.apply(x)


def batch(draw, rows, experts, dtype):
    """Sometimes all tokens go to one expert, so that a rank gets none."""
    choice = torch.randint(draw.choice([1, experts]), (rows,))
    return torch.randn(rows, WIDTH, dtype=dtype), choice, torch.rand(rows, dtype=dtype)


def generated(draw, example, experts):
    shapes = {"up": (experts, WIDTH, 16), "down": (experts, 16, WIDTH), "bias": (experts, 16)}
    weights = {k: nn.Parameter(torch.randn(s) / 3) for k, s in {**shapes, "gain": (16,)}.items()}
    model = module_with(None, before=nn.Linear(WIDTH, WIDTH), **weights).to(example[0].dtype)
    given = {"self": model, **dict(zip(("x", "choice", "scores"), example, strict=True))}
    writer = Writer(draw, given, {"halving": halving, "centring": centring})
    writer.write("ids, order = choice.sort()")
    writer.write(f"counts = ids.float().histc(bins={experts}, min=0, max={experts - 1})")
    writer.write(
        f"ends = counts.{draw.choice(['cumsum(0, dtype=torch.int32)', 'cumsum(0).int()'])}"
    )
    writer.write("scores, up = scores[order], self.up.transpose(1, 1)")
    writer.write("h = F.grouped_mm(self.before(x)[order], up, offs=ends)")
    values = ["h"]
    for _ in range(draw.randint(1, 3)):
        values.append(writer.add(ACROSS if draw.random() < 0.25 else ROW_WISE, values))
    writer.write(f"y = F.grouped_mm({values[-1]}, self.down, offs=ends)")
    type(model).forward = writer.function("(y * scores[:, None]).float().sin().sum()")
    return model


def traces_of(model, batches, is_dynamic):
    """For each rank, its trace and its inputs. Empty if capture gathers the experts."""
    weights = (Weight(k, tuple(p.shape), p.dtype) for k, p in model.named_parameters())
    plan, calls = Plan((Unit("", tuple(weights)),), RANKS, expert_parallel=RANKS), []

    def backend(module, inputs):
        inputs = stand_ins(model, inputs)
        try:
            found = send_tokens(module, inputs, plan)
            traced = trace(found.module, inputs, False, found.parts)
        except (CannotSendTokens, RuntimeError) as error:  # the latter needs the number of rows
            print("refused:", error)
            traced = None
        return lambda *inputs: calls.append((traced, inputs)) or module(*inputs)

    call = captured(model, backend)
    for each in batches:
        for tensor in each:
            (torch._dynamo.maybe_mark_dynamic if is_dynamic else torch._dynamo.mark_static)(
                tensor, 0
            )
        call(*each)
    if not all(traced for traced, _ in calls):
        return []
    exchanges = [filter(is_exchange, t.captured.graphs.forward.nodes) for t, _ in calls]
    # Ranks whose experts differ in what they compute vote against sending.
    return calls if len({next(each).meta["work"] for each in exchanges}) == 1 else []


class Threads(Tokens):
    def __init__(self, rank, barrier, posted):
        self._rank, self._barrier, self._posted = rank, barrier, posted

    def _all_to_all(self, sends, receives):
        self._posted[self._rank] = sends
        self._barrier.wait()
        for at, pieces in enumerate(receives):
            for peer, piece in enumerate(pieces):
                piece.copy_(self._posted[peer][at][self._rank])
        self._barrier.wait()


@torch.no_grad()
def run_rank(rank, call, barrier, posted):
    """The loss, and the gradient of each input, with zeros for the other rank's experts."""
    (traced, inputs), tokens = call, Threads(rank, barrier, posted)

    class Interpreter(fx.Interpreter):
        def run_node(self, node):
            if is_exchange(node):
                args = self.fetch_args_kwargs_from_env(node)[0]
                return getattr(tokens, node.target.__name__)(*args)
            return super().run_node(node)

    def parts(tensor):
        return torch.cat([tensor, torch.zeros_like(tensor[: len(tensor) % RANKS])]).chunk(RANKS)

    def value_of(meta):
        if "saved" in meta:
            return saved[meta["saved"]]
        if "tangent" in meta:
            return torch.ones(())
        value = inputs[meta["input"]]
        return parts(value)[rank] if meta["input"] in traced.parts else value

    graphs = traced.captured.graphs
    loss, *saved = run_graph(traced, graphs.forward, value_of, Interpreter)
    gradients = dict(enumerate(run_graph(traced, graphs.backward, value_of, Interpreter)))
    for at in (at for at in traced.parts if gradients[at] is not None):
        pieces = [
            gradients[at] if r == rank else torch.zeros_like(gradients[at]) for r in range(RANKS)
        ]
        gradients[at] = torch.cat(pieces)[: len(inputs[at])]
    return loss, {inputs[at]: each for at, each in gradients.items() if each is not None}


def check(seed):
    """Returns whether tokens travelled."""
    draw = random.Random(seed)
    while True:
        torch.manual_seed(draw.getrandbits(32))
        experts, dtype = draw.choice([3, 4]), draw.choice([torch.float32] * 3 + [torch.bfloat16])
        rows = draw.choice([(6, 6), (16, 16), (5, 9), (4, 4)])
        batches = [batch(draw, count, experts, dtype) for count in rows]
        try:
            model = generated(draw, batch(draw, rows[0], experts, dtype), experts)
            losses = [model(*each) for each in batches]
            sum(losses).backward()
        except RuntimeError:  # as for a write to what autograd has saved
            continue
        break
    is_dynamic = draw.random() < 0.4
    print(f"seed {seed}: {dtype}, {experts} experts, {rows}, {is_dynamic=}\n{model.forward.source}")
    if not (calls := traces_of(model, batches, is_dynamic)):
        return False
    run = partial(run_rank, barrier=Barrier(RANKS, timeout=60), posted={})
    with ThreadPoolExecutor(RANKS) as threads:
        results = list(threads.map(run, range(RANKS), calls))
    tolerance, ours = 5e-2 if dtype == torch.bfloat16 else 2e-5, {}
    for (loss, _), expected in zip(results, losses, strict=True):
        assert_alike(loss, expected, "the loss", tolerance, floor=1)
    for name, param in model.named_parameters():
        terms = [gradients[param] for _, gradients in results if param in gradients]
        ours[name] = sum(terms) if terms else None
    assert_same_gradients(ours, {k: p.grad for k, p in model.named_parameters()}, tolerance)
    return True


def test_tokens_travel_only_where_that_changes_nothing():
    travelled = [check(seed) for seed in seeds(20)]
    assert sum(travelled) >= len(travelled) // 4, "the grammar hardly reaches the pass"


@pytest.mark.parametrize("write", [lambda x: operator.ipow(x, 2), nn.ELU(inplace=True)])
def test_rows_that_change_between_the_matmuls_do_not_travel(write, capsys):
    def forward(self, x, choice, scores):
        ends = choice.float().histc(bins=4, min=0, max=3).cumsum(0).int()
        shift = scores[:, None] - 1
        hidden = F.grouped_mm(x, self.up, offs=ends) + shift
        write(shift)
        return F.grouped_mm(hidden, self.down, offs=ends).sum()

    shapes = {"up": (4, WIDTH, 16), "down": (4, 16, WIDTH)}
    model = module_with(forward, **{k: nn.Parameter(torch.randn(s)) for k, s in shapes.items()})
    assert not traces_of(model, [batch(random.Random(0), 6, 4, torch.float32)], is_dynamic=False)
    assert "changes something between" in capsys.readouterr().out
