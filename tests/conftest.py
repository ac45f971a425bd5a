import gc
import os
import tempfile

import pytest
from ranks import DEVICE, SIMULATED, close_pools

# These ask their framework or transport for CPU ranks, which the pools on a GPU are not.
CPU_ONLY = (
    "test_switch.py",
    "test_scripts_for",
    "test_lazy_loading.py",
    "test_trl.py",
    "test_run.py",
    "test_diffusers.py",
    "test_quantized.py",
    "test_accelerate.py",
    "test_lightning",
    "test_trainer.py",
    "test_vendor_transport.py",
)
# These keep one core busy, so CI runs them beside the others. That leaves out tests with processes.
ONE_CORE = ("tests/passes/", "tests/capture/test_lazy_logits.py", "tests/cli/test_plan_command.py")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def has_processes(test):
    return hasattr(test, "on_each_rank") or {"pool", "subprocess"} & {*test.__code__.co_names}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    gc.freeze()  # all that collecting has imported; see ranks.py
    if not config.getoption("--all") and not any("::" in arg for arg in config.args):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    for item in items:
        if item.nodeid.startswith(ONE_CORE) and not has_processes(item.function):
            item.add_marker(pytest.mark.one_core)
        if DEVICE != "cpu" and item.path.name.startswith(CPU_ONLY):
            item.add_marker(pytest.mark.skip(reason="needs an empty CUDA_VISIBLE_DEVICES"))


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaks at exit


@pytest.fixture(autouse=True, scope="session")
def _rank_processes():
    # Ranks inherit this, so the tests share Inductor's cache with each other, not with the user.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        yield
        close_pools()


@pytest.fixture
def empty_device():
    """New simulated ranks, without the tensors and the segments that earlier tests have left."""
    close_pools(SIMULATED)
