import pytest
import torch
from model_fixtures import LastPixelModel, make_images

from sparsegan.attacks import PGD0, GreedyFool, OnePixelScan, RandomPixels, SparsePGD
from sparsegan.attacks.sizes import get_default_sizes
from sparsegan.utils.errors import ConfigError


@pytest.mark.filterwarnings("ignore::sparsegan.engine.problem.flags.InconclusiveAttackWarning")
def test_the_success_rate_matches_the_hit_probability():
    """Half of the corner colors succeed, and k positions include the last one with p = k / 100."""
    images = make_images(2000, (3, 10, 10)) // 2
    result = RandomPixels(at=[40], precision="float32")(LastPixelModel(), images, [0] * 2000)
    for k in (10, 40, 100):
        success_rate = (result.success & (result.size <= k)).float().mean()
        assert success_rate == pytest.approx(k / 200, abs=0.03)
    assert set(result.images[result.images != images].tolist()) == {0, 255}
    # The clean image and the check of the fast path take one pass each, as does each size.
    assert {tuple(steps) for steps in result.improvements} >= {(), ((3, 1),), ((6, 5),)}


def test_sizes_are_validated_and_sorted():
    assert [GreedyFool(at=at).at for at in ([5, 1, 5], 3, "1, 3")] == [(1, 5), (3,), (1, 3)]
    for invalid in ([], [0], [1.5], "few", torch.nan):
        with pytest.raises(ConfigError, match=r"\bat\b"):
            GreedyFool(at=invalid)
    assert get_default_sizes(1) == (1,)


def test_a_fixed_size_is_the_only_one_tested():
    attacks = PGD0(pixels=7), PGD0(unit="rows"), SparsePGD(pixels=2, unit="rows"), OnePixelScan()
    assert [list(attack.get_tested_sizes()) for attack in attacks] == [[7], [], [2], [1]]
