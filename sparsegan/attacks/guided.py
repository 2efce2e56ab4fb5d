"""The base class of attacks that are guided by a distortion map."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsegan.attacks.base import Attack, FlagMasks
from sparsegan.distortion.maps import PERCENTILES, load_validated_distortion, pixel_weights
from sparsegan.distortion.networks import choose_chunk_size
from sparsegan.distortion.visibility import compute_amplitude_scale
from sparsegan.engine import SIZE_NOT_FOUND, Flag, Problem
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.surrogates import compute_smoothing_strength
from sparsegan.utils.errors import ConfigError

_FIRST_AMPLITUDE = 7  # in 8-bit steps: the bound in the first stage of a `hidden` search
_AMPLITUDE_FACTOR = 3  # from one stage to the next


@dataclass(kw_only=True)
class MapGuided(Attack):
    """An attack that can prefer the pixels where a perturbation is least perceptible.

    Args:
        eps: Maximum perturbation of a value, in 8-bit steps. If None, there is no limit.
        distortion: The distortion map rho: sigma, a shipped name (cifar10, natural), or a path
            from `train`.
        percentiles: Pixels below the first percentile of an image's map have weight 1, and those
            above the second are never changed. If None, 25 and 70, except that a `hidden` search
            with critics may change any pixel.
        taper: Scale each pixel's eps by 1 - rho, as the GAN scales its noise. This needs more
            pixels, and is less perceptible.
        hidden: Start with an amplitude of a few 8-bit steps, scaled by the map, and raise it only
            for images that are not fooled. If None, true when there is a map and no eps.
        stealth: Trades sparsity for imperceptibility. It divides those amplitudes, and multiplies
            the weight of the map's critics. At 0 the map only ranks the pixels, as in the paper.
        grey: Perturb all channels of a pixel equally, because chromatic perturbations are easy to
            detect. If None, true when there is a map.
    """

    eps: int | None = None  # type: ignore[assignment]
    distortion: str | None = None
    percentiles: tuple[float, float] | None = None
    taper: bool = False
    hidden: bool | None = None
    stealth: float = 1.0
    grey: bool | None = None

    def __post_init__(self) -> None:
        if self.hidden is None:
            self.hidden = bool(self.distortion) and self.eps is None
        self.eps = 255 if self.eps is None else self.eps
        super().__post_init__()
        self._validate_range("stealth", 0, 10)
        low, high = self.percentiles or PERCENTILES
        if not 0 <= low <= high <= 100:
            raise ConfigError(f"percentiles must be ascending and in [0, 100], got {low}, {high}.")
        if isinstance(self.distortion, Path):
            self.distortion = str(self.distortion)
        map_options = {"taper": self.taper, "hidden": self.hidden, "stealth": self.stealth != 1}
        for name, is_set in map_options.items():
            if is_set and not self.distortion:
                raise ConfigError(f"{name} needs a distortion map. Set `distortion`.")
        _ = self.map  # raises for an invalid spec before the data is loaded

    @cached_property
    def map(self) -> nn.Module | None:
        return load_validated_distortion(self.distortion) if self.distortion else None

    @torch.no_grad()
    def compute_distortion_map(self, images: Tensor) -> Tensor:
        """Return rho, shape (N, 1, H, W), for `images` of shape (N, C, H, W) in [0, 255]."""
        assert self.map
        network, chunks = self.map.to(images.device), images.split(choose_chunk_size(images))
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([network(chunk.byte()) for chunk in chunks])

    def restrict_threat_model(self, threat_model: ThreatModel) -> ThreatModel:
        achromatic = self.map is not None if self.grey is None else self.grey
        threat_model = replace(threat_model, achromatic=achromatic)
        if not self.taper:
            return threat_model
        rho = self.compute_distortion_map(_unflatten_clean(threat_model)).flatten(2)
        return threat_model.limit_amplitude((threat_model.eps * (1 - rho)).ceil())

    def list_amplitudes(self) -> list[int]:
        """Return the L-infinity bound of each stage of the search. The last is eps."""
        assert self.eps
        if not (self.hidden and self.stealth):
            return [self.eps]
        first = max(round(_FIRST_AMPLITUDE / self.stealth), 1)
        amplitudes = (first * _AMPLITUDE_FACTOR**stage for stage in range(3))
        return [*(amplitude for amplitude in amplitudes if amplitude < self.eps), self.eps]

    def search(self, problem: Problem) -> FlagMasks | None:
        """Run `search_stage` at each amplitude, on the images that are not yet fooled."""
        amplitudes, max_passes = self.list_amplitudes(), self.get_max_passes()
        images = _unflatten_clean(problem.threat_model)
        rho = self.compute_distortion_map(images).flatten(1) if self.map else None
        if rho is None or len(amplitudes) == 1:
            return self.search_stage(problem, rho, max_passes)
        fractions, passes = self.compute_amplitude_fractions(images, rho)[:, None], max_passes
        first_strength = compute_smoothing_strength(amplitudes[0])
        flags: FlagMasks = {}
        for amplitude in amplitudes:
            unfooled_mask = problem.attackable_mask & (problem.sizes == SIZE_NOT_FOUND)
            if not unfooled_mask.any():
                break
            if amplitude > amplitudes[0]:
                flags.setdefault(Flag.AMPLITUDE_RAISED, unfooled_mask)
            stage = replace(problem, attackable_mask=unfooled_mask)
            if amplitude < amplitudes[-1]:
                passes //= 2  # the other half is reserved for the later stages
                threat_model = problem.threat_model.limit_amplitude((amplitude * fractions).round())
                stage = replace(stage, threat_model=replace(threat_model, eps=amplitude))
                stage = stage.limit_budget(max_passes - passes)
            stage = stage.scale_smoothing(compute_smoothing_strength(amplitude) / first_strength)
            for flag, mask in (self.search_stage(stage, rho, passes) or {}).items():
                flags[flag] = mask | flags.get(flag, mask)
        return flags

    def compute_amplitude_fractions(self, images: Tensor, rho: Tensor) -> Tensor:
        """Return the fraction of a stage's amplitude that each pixel may use, shape (N, pixels)."""
        fractions = compute_amplitude_scale(images.byte()).flatten(1).clamp(max=1)
        if self.uses_map_penalty():
            return fractions
        tolerance = 1 - rho
        median = tolerance.sort().values[:, tolerance.shape[1] // 2, None]
        return fractions.minimum((tolerance / median).nan_to_num(1))

    def uses_map_penalty(self) -> bool:
        """Return whether the map is a term of the search's loss, instead of a bound."""
        return False

    def search_stage(self, problem: Problem, rho: Tensor | None, passes: int) -> FlagMasks | None:
        """Run the subclass's algorithm for up to `passes` passes. `rho` has shape (N, pixels)."""
        raise NotImplementedError

    def compute_weights(self, threat_model: ThreatModel, rho: Tensor | None) -> Tensor:
        """Return selection weights of shape (N, pixels). A pixel of weight 0 is never selected."""
        if rho is None:
            return threat_model.mutable_mask.float()
        percentiles = self.percentiles or ((100, 100) if self.uses_map_penalty() else PERCENTILES)
        return pixel_weights(rho, percentiles, threat_model.mutable_mask)

    def compute_heat_map(
        self, model: nn.Module, images: Tensor, labels: Tensor
    ) -> tuple[str, Tensor] | None:
        return ("Distortion map", self.compute_distortion_map(images)[:, 0]) if self.map else None


def _unflatten_clean(threat_model: ThreatModel) -> Tensor:
    return threat_model.clean.unflatten(2, (threat_model.units.height, threat_model.units.width))
