"""Units against plain loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegan.engine.problem.units import Units
from sparsegan.utils.errors import ConfigError

KEYS = {
    "values": lambda c, y, x: (c, y, x),
    "pixels": lambda c, y, x: (y, x),
    "rows": lambda c, y, x: y,
    "columns": lambda c, y, x: x,
    "tiles:3": lambda c, y, x: (y // 3, x // 3),
}
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 8), st.integers(1, 8))


@pytest.mark.parametrize("name", KEYS)
@given(SHAPES, st.integers(0, 1000))
def test_counts_and_groups(name, shape, seed):
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    delta, units = (noise * (noise.abs() > 1.2)).flatten(2), Units(name, shape)
    expected = [
        len({KEYS[name](*position) for position in x.view(shape).nonzero().tolist()}) for x in delta
    ]
    assert units.count_changed(delta).tolist() == expected
    assert units.ungroup_values(units.group_values(delta)).equal(delta)
    unit_mask = units.broadcast_to_values((units.sum_values(delta.abs()) > 0).float())
    assert units.count_changed(unit_mask).tolist() == expected
    assert (delta * unit_mask).equal(delta)


@pytest.mark.parametrize("name", ["pixel", "tiles", "tiles:0", "tiles:2.5"])
def test_an_unknown_unit_is_rejected(name):
    with pytest.raises(ConfigError, match=name):
        Units(name, (3, 4, 4))
