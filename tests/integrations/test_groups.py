"""Under the switch, a group of ranks that share positions trains as one process would."""

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from architectures import VOCABULARY, llama
from frameworks import eagerly, launched, on_two_ranks, switched_on
from ranks import on_ranks
from reference import Stack, assert_close, rank, seeded
from torch.utils.data import DataLoader

import shardpass


@pytest.mark.slow
@on_ranks(4)
@launched
def test_a_script_sees_each_group_as_one_process():
    with switched_on(context_parallel=2):
        accelerator = Accelerator(cpu=True)
    model = Stack(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    *_, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(range(7), 2)
    )
    assert next(iter(loader)).tolist() == [[0, 1], [2, 3]][rank() // 2]
    for convert in (torch.clone, torch.Tensor.tolist):
        gathered = [accelerator.gather_for_metrics(convert(batch)) for batch in loader]
        assert [int(each) for batch in gathered for each in batch] == list(range(7))
    assert accelerator.reduce(torch.tensor(5)) == 10
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]


@pytest.mark.slow
@on_two_ranks
def test_a_trainer_counts_each_batch_once(tmp_path):
    rows = torch.randint(3, VOCABULARY, (6, 17), generator=seeded(0))
    samples = [{"input_ids": row, "labels": row} for row in rows]
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True}
    settings |= {"train_sampling_strategy": "sequential", "include_num_input_tokens_seen": "all"}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    model = llama(num_hidden_layers=1)
    with torch.no_grad():
        expected = model(rows[:2], labels=rows[:2]).loss
    with switched_on(context_parallel=2):
        trainer = hf.Trainer(
            model, hf.TrainingArguments(tmp_path, **settings), train_dataset=samples
        )
    assert_close(torch.tensor(trainer.train().training_loss), expected)
    assert "[trade]" in str(shardpass.explain(model))
    assert trainer.state.num_input_tokens_seen == 2 * 17
    assert trainer.state.total_flos == trainer.floating_point_ops({"input_ids": rows[:2]})
    assert trainer.get_total_train_batch_size(trainer.args) == 2
    with eagerly():
        assert len(trainer.predict(samples[:5]).predictions) == 5
