"""The GAN objective of Dong et al., "GreedyFool" (NeurIPS 2020), section 2.2, with dense noise."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus


def compute_discriminator_loss(clean: Tensor, attenuated: Tensor, noisy: Tensor) -> Tensor:
    """Return equation 8, from the discriminator's logits on x, x' and x''."""
    return (2 * softplus(-clean) + softplus(attenuated) + softplus(noisy)).mean()


@dataclass(frozen=True)
class PaperObjective:
    """`DistortionGAN` documents the fields. Images are RGB in [0, 1]."""

    noise: float = 8
    colour: float = 0
    weight: float = 0.894
    mean_rho: float = 0.5
    balance: float = 5

    def compute_losses(
        self, generator: nn.Module, discriminator: nn.Module, images: Tensor, noise: Tensor
    ) -> dict[str, Tensor]:
        """Return L_G and L_D. Each has gradients only for its own network."""
        rho = generator(images)
        attenuated = (images + (1 - rho) * noise).clamp(0, 1)
        noisy = (images + noise).clamp(0, 1)
        logits = discriminator(torch.cat([images, attenuated.detach(), noisy]))
        detached = {name: x.detach() for name, x in discriminator.named_parameters()}
        adversarial_loss = softplus(-functional_call(discriminator, detached, attenuated)).mean()
        regularizer = (self.weight * rho + self.balance * (rho - self.mean_rho) ** 2).mean()
        return {
            "generator": adversarial_loss + regularizer,
            "discriminator": compute_discriminator_loss(*logits.chunk(3)),
        }

    def sample_noise(self, images: Tensor, rng: torch.Generator) -> Tensor:
        uniform = torch.rand(len(images), 4, *images.shape[2:], generator=rng, device=images.device)
        # Greyscale images get achromatic noise, since chromatic noise is detectable at any pixel.
        is_color = (images != images[:, :1]).any((1, 2, 3), keepdim=True)
        uniform = uniform[:, :1].lerp(uniform[:, 1:], self.colour * is_color.to(uniform))
        return (2 * uniform.float() - 1) * self.noise / 255
