"""Training steps on the simulated device: right numbers, no race, and a host that never waits."""

from on_device import pair, rows, train
from ranks import on_simulated_device
from tensor_memory import Regression


@on_simulated_device(2)
def test_the_default_step():
    assert not train(*pair(Regression(3, 7)), rows(4, 7))
