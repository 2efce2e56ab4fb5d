# GreedyFool's tables 2 and 3: pixels and speed on CIFAR-10. The paper's limit is 10000.
data: cifar10
limit: 100
models:
  NIN: cifar10-nin
attacks:
  GreedyFool 255: {attack: GreedyFool, eps: 255}
  GreedyFool as published 255: {attack: GreedyFool, reduce: paper, eps: 255}
  JSMA 255: {attack: JSMA, eps: 255}
  SparseFool 255: {attack: SparseFool, eps: 255}
  PGD0 255: {attack: PGD0, pixels: 10, eps: 255}
  σ-PGD0 255: {attack: SigmaPGD0, pixels: 100, eps: 255}
  GreedySwap 255: {attack: GreedySwap, eps: 255}
  GreedyFool 100: {attack: GreedyFool, eps: 100}
  GreedyFool as published 100: {attack: GreedyFool, reduce: paper, eps: 100}
  JSMA 100: {attack: JSMA, eps: 100}
  SparseFool 100: {attack: SparseFool, eps: 100}
  PGD0 100: {attack: PGD0, pixels: 10, eps: 100}
  σ-PGD0 100: {attack: SigmaPGD0, pixels: 100, eps: 100}
  GreedySwap 100: {attack: GreedySwap, eps: 100}
  GreedyFool 10: {attack: GreedyFool, eps: 10}
  GreedyFool as published 10: {attack: GreedyFool, reduce: paper, eps: 10}
  JSMA 10: {attack: JSMA, eps: 10}
  SparseFool 10: {attack: SparseFool, eps: 10}
  PGD0 10: {attack: PGD0, pixels: 10, eps: 10}
  σ-PGD0 10: {attack: SigmaPGD0, pixels: 100, eps: 10}
  GreedySwap 10: {attack: GreedySwap, eps: 10}
