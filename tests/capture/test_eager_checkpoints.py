"""A checkpoint outside the graphs, whose recompute must take the path that its forward took."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from ranks import on_ranks
from reference import WIDTH, Block, Stack, assert_trains_alike, data, pair, square_loss
from torch import nn
from torch.utils import checkpoint as checkpointing

from shardpass.capture import blockwise

checkpoint = partial(checkpointing.checkpoint, use_reentrant=False)


class Relaying(Block):
    def forward(self, x, first=None):
        return super().forward(x if first is None else first(x))

    def step(self, x):
        return self.forward(x).sin()


class Deep(Stack):
    def __init__(self, apply_block):
        super().__init__(block=Relaying)
        self.apply_block = apply_block

    def forward(self, x):
        for block in self.blocks:
            x = self.apply_block(block, x, self.blocks[0])
        return x


class Segments(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Sequential(*(Block() for _ in range(4))))

    def forward(self, x):
        return checkpointing.checkpoint_sequential(self[0], 2, x, use_reentrant=False)


class WholeLoop(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x)


MODELS = {
    "a method": lambda: Deep(lambda block, x, _: checkpoint(block.step, x)),
    "a block that calls another": lambda: Deep(checkpoint),
    "segments": Segments,
    "the whole loop": lambda: WholeLoop(Stack()),
}


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_checkpoints_in_a_deep_model(name):
    with patch.object(blockwise, "MAX_BLOCKS_IN_ONE_GRAPH", 2):
        assert_trains_alike(*pair(MODELS[name]()), square_loss, steps=2)


class Untraced(Stack):
    @torch.compiler.disable
    def forward(self, x):
        return checkpoint(self.blocks[0], x)


@on_ranks(2)
def test_a_checkpointed_block_that_has_also_been_called_directly():
    def run(model, step):
        with torch.no_grad():
            model.blocks[0](data(4, WIDTH))
        return square_loss(model, step)

    assert_trains_alike(*pair(Untraced(depth=1)), run, steps=1)
