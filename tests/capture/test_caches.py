"""transformers' blocks share a trace while each fills its own layer of the cache."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf
from architectures import SIZES, VOCABULARY
from ranks import on_ranks, slow
from reference import assert_close, assert_trains_alike, pair, tokens

from shardpass.execution.model import state_of
from shardpass.libraries.transformers_cache import filled_afterwards

DEEP = {**SIZES, "vocab_size": VOCABULARY, "num_hidden_layers": 8, "num_key_value_heads": 1}
CONFIGS = {"llama": hf.LlamaConfig(**DEEP), "window": hf.MistralConfig(**DEEP, sliding_window=4)}


def loss(model, step):
    """The cache must be complete, and must carry gradients."""
    ids = tokens(VOCABULARY, 2, 6, step=step)
    output = model(ids, labels=ids)
    return output.loss + output.past_key_values.layers[5].values.square().mean()


@pytest.mark.parametrize("name", ["llama", slow("window")])
@on_ranks(2)
def test_one_trace_serves_all_blocks(name):
    model, reference = pair(hf.AutoModelForCausalLM.from_config(CONFIGS[name]))
    assert_trains_alike(model, reference, loss, steps=1)
    assert state_of(model, "test").compiler.captures <= 4

    ids = tokens(VOCABULARY, 2, 6)
    caches = [each(ids, labels=ids).past_key_values for each in (model, reference)]
    assert type(caches[0]) is hf.DynamicCache and caches[0].get_seq_length() == 6
    with torch.no_grad():
        following = [reference(ids[:, :1], past_key_values=cache).logits for cache in caches]
    assert_close(*following, "the next token's logits")


def through_a_block(cache):
    """What a traced block gets from its `update`, and the cache that it was given."""
    block, given, x = torch.nn.Module(), {0: cache}, torch.ones(1, 1, 3, 2)
    block.layer_idx = 1
    run = torch.compile(lambda cache: cache.update(x + 1, x + 2, block.layer_idx), backend="eager")
    with filled_afterwards(block, given):
        return run(given[0])[1], given[0]


def test_a_cache_that_a_block_returns_is_an_ordinary_one():
    cache = hf.DynamicCache(config=CONFIGS["llama"])
    values, returned = through_a_block(cache)
    assert returned is not cache and type(returned) is hf.DynamicCache
    assert returned.layers is cache.layers
    assert torch.equal(copy.deepcopy(returned).layers[1].values, values)


@pytest.mark.parametrize("owner", [hf.DynamicCache, hf.DynamicLayer])
def test_a_patched_update_has_its_say(owner):
    with mock.patch.object(owner, "update", lambda self, keys, values, *_: (keys, values / 2)):
        values, _ = through_a_block(hf.DynamicCache(config=CONFIGS["llama"]))
    assert values.eq(1.5).all()
