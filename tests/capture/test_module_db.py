"""PyTorch's own modules on three ranks. SHARDPASS_SAMPLES is the most inputs to try for each."""

import os

import module_sweep
import pytest
from ranks import Pool

SAMPLES = int(os.environ.get("SHARDPASS_SAMPLES", 1))
#: Without that variable, the sweeps take every fourth entry.
STRIDE = 1 if "SHARDPASS_SAMPLES" in os.environ else 4


@pytest.mark.slow
def test_modules_match_the_reference():
    # Ranks of their own, since importing the database changes PyTorch's global settings.
    ranks, counts, failures = Pool(3), {}, {}
    names = ranks.run(module_sweep.names)[0][::STRIDE]
    for name in dict.fromkeys(["nn.GRU", "nn.BatchNorm2d", "nn.Bilinear", *names]):
        try:
            counts[name] = ranks.run(module_sweep.check, name=name, most_samples=SAMPLES)[0]
        except pytest.fail.Exception as failure:
            ranks, failures[name] = Pool(3), str(failure).splitlines()[-8:]
    ranks.close()
    print(f"{len(counts)} modules match on {sum(counts.values())} samples; {len(failures)} fail")
    assert counts and not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())


@pytest.mark.slow
def test_functions_of_a_parameter_match_the_reference():
    ranks = Pool(3)
    compared, wrong = ranks.run(module_sweep.check_operators, most_samples=SAMPLES, stride=STRIDE)[
        0
    ]
    ranks.close()
    print(f"{compared - len(wrong)} of {compared} samples match")
    assert compared and not wrong
