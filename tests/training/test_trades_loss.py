import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F

from sparsegan.training.trades_loss import TradesLoss


@pytest.mark.parametrize(("balance_classes", "weights"), [(False, [1, 1, 1]), (True, [1, 3, 0])])
def test_losses_match_torch(balance_classes, weights):
    clean, adversarial = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0))
    labels, weights = torch.tensor([0] * 6 + [1] * 2), torch.tensor(weights).float()
    divergences = kl_divergence(Categorical(logits=clean), Categorical(logits=adversarial))
    expected = {
        "clean": F.cross_entropy(clean, labels, weights),
        "robust": divergences @ weights[labels] / weights[labels].sum(),
    }
    actual = TradesLoss(balance_classes)(clean, adversarial, labels, None, lambda x: x)
    torch.testing.assert_close(actual, expected)
