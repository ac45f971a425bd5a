"""The rules of `grammar` for wide values such as logits, and the batches that they read."""

import torch

WIDTH = 4
ROW_WISE = [
    "{new} = {a}.tanh() * 3",
    "{new} = {a} / 1.5",
    "{new} = F.silu({a})",
    "{new} = {a}.float()",
    "{new} = {a}.double()",
    "{new} = {a}.bfloat16()",
    "{new} = {a}.to(self.prior.device, torch.float64)",
    "{new} = {a}.contiguous()",
    "{new} = {a} * {b}.sigmoid()",
    "{new} = {a} + 0.5 * {b}",
    "{new} = {a} - 0.5 * {b}.detach()",
    "{new} = {a} + self.prior",
    "{new} = {a} * self.gain",
    "{new} = {a} * mask[..., None]",
    "{new} = {a}.masked_fill(~mask[..., None], 0.5)",
    "{new} = {a}.log_softmax(-1)",
    "{new} = {a}.softmax(-1) * 9",
    "{new} = {a} - {b}.logsumexp(-1, keepdim=True)",
    "{new} = {a} * {b}.mean(-1)[..., None].cos()",
    "{new} = {a}.flatten(0, 1)",
    "{new} = {a}.view(*y.shape, -1)",
    "{new} = {a}[None][0]",
    "{new} = {a}[..., :-1]",
    "{new} = {a}[..., 1:] - 0.5 * {a}[..., :-1]",
    "{new} = {a} * (torch.arange({a}.shape[-1]) / 3).cos()",
]
SHIFTS = [
    "{new} = {a}[..., :-1, :]",
    "{new} = {a}[..., 1:, :]",
    "{new} = {a}[..., 2:-3, :]",
    "{new} = {a}[..., 1:, :] - 0.5 * {a}[..., :-1, :]",
    "{new} = {a}[..., 2:, :] * {b}[..., :-2, :].cos()",
    "{new} = {a}[..., 1:, :] * {b}[..., 1:, :].cos()",
    "{new} = {a}[..., :12, :]",
    "{new} = {a}[..., :0, :]",
    "{new} = {a}[:, ::2]",
    "{new} = {a}[1:]",
]
WRITES = [
    "{a}.mul_(0.5)",
    "{a}.add_({b}.detach().sin())",
    "{a} += self.prior",
    "{a}[..., :2] *= 2",
    "{a}[..., 1:, :] += 1",
    "{a}.masked_fill_(~mask[..., None], 0.25)",
    "{a}.data.mul_(0.5)",
    "{new} = ({a} + 0.1).relu_()",
    "self.prior.add_(0.1)",
    "self.prior.data.mul_(0.5)",
    "self.prior.copy_({a}.detach().flatten(0, -2).sum(0).cos())",
]
ACROSS_ROWS = [
    "{new} = {a} - 0.5 * {b}.mean(0)",
    "{new} = {a} * {b}.mean().cos()",
    "{new} = {a}.softmax(-2) * 9",
    "{new} = {a}.cumsum(-2) / 4",
    "{new} = {a}.flip(-2)",
    "{new} = {a}.transpose(0, 1)",
    "{new} = {a} + {b}.mT",
    "{new} = {a}.reshape({a}.mT.shape)",
    "{new} = {a} * {b}.sum(-1).cos()",
    "{new} = {a} * torch.arange({a}.shape[-2])[:, None].cos()",
    "{new} = {a} * {a}.shape[-2] / 16",
    "{new} = F.dropout({a}, 0.25)",
]
WIDE = 3 * ROW_WISE + 2 * SHIFTS + 2 * WRITES + ACROSS_ROWS

ENTROPY = "F.cross_entropy({a}.flatten(0, -2), labels({a}, y).flatten()"
TERMS = [
    f"{{new}} = {ENTROPY})",
    f"{{new}} = {ENTROPY}, label_smoothing=0.2)",
    f"{{new}} = {ENTROPY}, self.prior.abs().to({{a}}))",
    f"{{new}} = {ENTROPY}, reduction='sum') / 32",
    f"{{new}} = {ENTROPY}, reduction='sum') / (y >= 0).sum()",
    f"{{new}} = {ENTROPY}, reduction='none').sum() / (y >= 0).sum()",
    f"{{new}} = ({ENTROPY}, reduction='none') * mask.flatten()).sum() / mask.sum()",
    f"{{new}} = {ENTROPY}, reduction='none').where(mask.flatten(), 0).sum() / mask.sum()",
    f"{{new}} = ({ENTROPY}, reduction='sum') / 32).sqrt()",
    "{new} = -{a}.log_softmax(-1).gather(-1, labels({a}, y).clamp(min=0)[..., None]).mean()",
    "{new} = {a}.logsumexp(-1).square().mean() / 8",
    "{new} = {a}.square().mean()",
    "{new} = ({a}[..., 1:, :] - {a}[..., :-1, :]).square().mean()",
]
TERMS_IN_TWO_SUMS = [
    "{new} = {a}.square().flatten(0, -2).mean(0).sum() / 8",
    "{new} = {a}.square().mean(-2).mean()",
]
METRICS = [
    "{new} = {a}",
    "{new} = {a}.detach()",
    "{new} = {a}.detach().flatten(0, -2)",
    "{new} = {a}.detach().sum(-1)",
    "{new} = {a}.detach().square().mean()",
    "{new} = (({a} > 1e-9).long() * 1_000_003).sum()",
]


def labels(scores, y):
    """As many as there are rows of scores."""
    rows = y.flatten()[: scores.shape[:-1].numel()].view(scores.shape[:-1])
    return rows.clamp(max=scores.shape[-1] - 1)


def batch(draw, shape, dtype, may_be_unlabelled=False):
    y = torch.randint(8, shape)
    share = draw.choice([0.0, 0.3, 1.0, 1.0] if may_be_unlabelled else [0.0, 0.3])
    y = y.masked_fill(torch.rand(shape) < share, -100)
    return torch.randn(*shape, WIDTH, dtype=dtype).requires_grad_(), y, y >= 0
