import gc
import os
import tempfile

import pytest
from ranks import DEVICE, close_pools

# Slow variants of what other tests cover. Without them CI stays within 20 minutes on two cores.
SLOW = (
    "test_architectures.py::test_matches_the_reference_with_all_weights_in_graphs[bert]",
    "test_architectures.py::test_matches_the_reference_with_all_weights_in_graphs[t5]",
    "test_architectures.py::test_matches_the_reference_with_all_weights_in_graphs[vit]",
    "test_benchmarks.py::test_the_sweep_updates_only_what_it_ran",
    "test_budget.py::test_a_tight_budget_splits_the_planners_units_on_any_of_the_ranks[shape2",
    "test_demo.py::test_ctrl_c_ends_all_ranks_quietly",
    "test_entry_points.py::test_adapters_switched_off_and_merged",
    "test_examples.py::test_finetune_saves_a_model_that_has_learned",
    "test_lightning_fabric.py::test_the_example_under_torchrun",
    "test_memory_model.py::test_peak_is_within_a_tenth_of_the_measured_one[resnet]",
    "test_memory_model.py::test_peak_is_within_a_tenth_of_the_measured_one[vit]",
    "test_ranks_that_differ.py::test_mixtral_with_its_python_loop_over_experts",
    "test_routines.py::test_replicas_leave_their_routine[2]",
    "test_trainer.py::test_bf16_and_activation_checkpointing_are_captured_and_match_ddp",
    "test_trainer.py::test_checkpoints_resuming_and_the_best_model_match_ddp[with_",
    "test_trainer.py::test_generation_matches_ddp",
    "test_trainer.py::test_model_init_and_an_optimizer_of_the_users",
    "-inductor]",
)
# These ask their framework or transport for CPU ranks, which the pools on a GPU are not.
CPU_ONLY = ("test_accelerate.py", "test_lightning", "test_trainer.py", "test_vendor_transport.py")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow variants")


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # all that collecting has imported; see ranks.py
    if not config.getoption("--all") and not any("::" in arg for arg in config.args):
        slow = [item for item in items if any(part in item.nodeid for part in SLOW)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    for item in items:
        if DEVICE != "cpu" and item.path.name.startswith(CPU_ONLY):
            item.add_marker(pytest.mark.skip(reason="needs an empty CUDA_VISIBLE_DEVICES"))


@pytest.fixture(autouse=True, scope="session")
def _rank_processes():
    # Ranks inherit this, so the tests share Inductor's cache with each other, not with the user.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        yield
        close_pools()
