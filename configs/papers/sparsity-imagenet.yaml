# GreedyFool's tables 1 and 3: pixels and speed with Inception-v3. The paper's limit is 5000.
# Set --data to images with ImageNet labels.
data: samples
limit: 4
models:
  Inception-v3: timm:inception_v3.tv_in1k
attacks:
  GreedyFool 255: {attack: GreedyFool, eps: 255}
  GreedySwap 255: {attack: GreedySwap, budget: 200, eps: 255}
  PGD0 255: {attack: PGD0, pixels: 100, restarts: 1, eps: 255}
  SparseFool 255: {attack: SparseFool, classes: 2, eps: 255}
  GreedyFool 100: {attack: GreedyFool, eps: 100}
  GreedySwap 100: {attack: GreedySwap, budget: 200, eps: 100}
  PGD0 100: {attack: PGD0, pixels: 100, restarts: 1, eps: 100}
  SparseFool 100: {attack: SparseFool, classes: 2, eps: 100}
  GreedyFool 10: {attack: GreedyFool, eps: 10}
  GreedySwap 10: {attack: GreedySwap, budget: 200, eps: 10}
  PGD0 10: {attack: PGD0, pixels: 100, restarts: 1, eps: 10}
  SparseFool 10: {attack: SparseFool, classes: 2, eps: 10}
