"""All constants of GreedySwap. Tune them on the even half of the zoo (`make zoo`)."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduleSettings:
    round_passes: int = 200  # also the default budget of an image that has converged
    # Step counts of the phases, as fractions of a round's passes.
    grow_fraction: float = 0.14
    anneal_fraction: float = 0.15
    small_eps_anneal_fraction: float = 0.28  # where perturbations add up almost linearly
    trim_fraction: float = 0.39
    # A collective criterion starts by trimming: this many steps per square root of the unit count.
    first_trim_rate: float = 0.18
    min_first_trim_steps: int = 20  # a round that has no room for them grows its first set
    max_first_trim_fraction: float = 0.33
    query_fraction: float = 0.6
    initial_query_fraction: float = 0.45  # before the rectangle search, without a gradient
    rectangle_fraction: float = 0.3
    scan_fraction: float = 0.08
    max_scan_size: int = 4  # up to this best size, a single pixel may be enough
    warmup_steps: int = 4  # swap steps before a new set is compared with the current one
    # Cycled by round: factors on the smoothing strength and on the annealing loss's temperature.
    smoothing_factors: tuple[float, ...] = (1, 0.5, 1.6)
    temperature_factors: tuple[float, ...] = (1, 0.35)
    shrink_threshold: float = 0.95  # a round has made progress if the size ratio is below this
    first_round_shrink_threshold: float = 0.75
    max_extended_passes: int = 1000  # by default, for an image that is still improving
    max_passes: int = 4000  # by default, for an image without a success, an eps or a mask
    undecided_range: float = 1.3  # times the square root of a size in `at`


@dataclass(frozen=True)
class GrowSettings:
    margin_fraction: float = 0.25  # the decrease that a step aims for
    min_growth: float = 0.15  # as a fraction of the current size
    deadline_growth_factor: float = 1.5  # both rise to this value over the remaining steps
    min_alignment: float = -0.5  # of the perturbation with the descent direction, in [-1, 1]
    abort_size: int = 32  # from this size, a set that increases the margin is abandoned


@dataclass(frozen=True)
class SwapSettings:
    ema_decay: float = 0.7  # of the gradient
    pool_size: int = 64  # new units come from the best `pool_size` + 2 * (units to add)
    max_swap_fraction: float = 0.25
    add_noise: float = 0.4  # the standard deviation of the logarithm of the new units' gains
    drop_noise: float = 0.3  # that of the current units' contributions, relative to their mean
    acceptance_tolerance: float = 0.15  # a margin increase, in mean contributions of a unit
    penalty_decay: float = 0.03  # per step; a rejected unit's gain is halved
    max_stalled_steps: int = 3  # before a set that is too small grows again
    step_size_growth: float = 1.3  # after a step that lowers the margin
    step_size_decay: float = 0.7  # after one that does not
    min_step_units: float = 3
    restart_step_size: float = 0.3
    first_drop_fraction: float = 0.1  # removed from a grown set, beyond its redundant units
    later_drop_fraction: float = 0.02  # removed from any other set


@dataclass(frozen=True)
class AnnealSettings:
    initial_size_fraction: float = 0.83  # of the best size
    initial_temperature: float = 0.38  # of the soft mask, on the logarithm of the gains
    final_temperature: float = 0.005
    # A unit's amplitude is its mask value to this power, since a network's response to a small
    # perturbation predicts that at the bound badly. It rises to 1 for a small eps.
    amplitude_exponent: float = 0.6
    selection_bonus: float = 0.4  # the final relative gain bonus of a selected unit
    loss_temperature: float = 7.0  # in logits, at the first step
    initial_ema_decay: float = 0.3  # of the gradient
    final_ema_decay: float = 0.9
    size_rate: float = 0.012  # the largest relative growth per step; shrinking is 4 times as fast
    size_update_threshold: float = 0.67  # the remaining fraction below which the size adapts


@dataclass(frozen=True)
class TrimSettings:
    initial_fraction: float = 0.25  # of all units
    first_set_fraction: float = 0.015  # the same for a collective criterion, at an eps of 255
    first_set_temperature: float = 5.0  # of such a criterion's loss, until the first success
    initial_step_size: float = 0.26  # as a fraction of eps
    final_step_size_ratio: float = 0.15
    momentum: float = 0.2
    inactive_decay: float = 0.75  # per step, of the perturbation of an unselected unit
    initial_drop_fraction: float = 0.24  # after a success
    final_drop_fraction: float = 0.02
    regrowth_ratio: float = 0.25  # after a failure, relative to the drop fraction
    growth_factor: float = 1.5  # per step, before the first success
    check_step: int = 10  # by this step, the margin must have decreased
    min_decrease_ratio: float = 0.1  # by this fraction of the first-order prediction


@dataclass(frozen=True)
class QuerySettings:
    growth_fraction: float = 0.15  # per step, before the first success
    greedy_steps: int = 30  # for these steps, growth must lower the margin
    max_fraction: float = 0.3  # of the set, that a step exchanges or drops
    min_fraction: float = 0.01
    initial_drop_fraction: float = 0.1
    fraction_growth: float = 1.4  # after a step that lowers the margin
    fraction_decay: float = 0.93  # after one that does not
    max_stalled_steps: int = 20  # before a drop of several units is reverted
    # Cumulative probabilities of a new unit's position. The remainder is a global move.
    recolor_probability: float = 0.12  # at a removed unit
    shift_probability: float = 0.42  # near a removed unit
    cluster_probability: float = 0.72  # near any current unit
    min_position_weight: float = 0.3  # of a global move, relative to the mean gradient gain
    neighbor_radius: int = 2  # in units
    copy_probability: float = 0.7  # of taking the reference unit's corner
    flip_probability: float = 0.2  # of each further value, when recoloring
    small_unit_values: int = 4  # larger units are recolored more often, with fewer flips
    max_rectangle_radius: float = 0.5  # as a fraction of the side


@dataclass(frozen=True)
class LabelSettings:
    max_passes: int = 1000  # of a fooled image, by default
    center_sigma: float = 0.28  # of the prior over positions, as a fraction of the side
    distance_exponent: float = 3  # of a color's distance from the clean one, in that prior
    initial_size: int = 4  # of a random set
    size_growth: float = 1.3  # after a random set has failed
    restart_steps: int = 24  # random sets after the first success
    restart_ratio: float = 0.85  # their size over the current size
    max_drop_fraction: float = 0.25
    drop_fraction_decay: float = 0.8  # after a failure
    # A unit's blame is the sum of 1 / (removed units)^2 over the failures that removed it.
    min_blame: float = 0.3  # below it, a removal is tried before any exchange
    new_blame: float = 0.6
    blame_decay: float = 0.7  # after a success
    blame_exponent: float = 3  # a unit is removed with a weight of 1 / blame^exponent
    shrink_probability: float = 0.5  # that an exchange removes two units instead of one
    local_probability: float = 0.65  # that a new unit is near a current one
    copy_probability: float = 0.5  # that it has that unit's color
    max_radius: int = 3  # in units
    max_draws: int = 8  # of a candidate that has not been evaluated
    fallback_interval: int = 45  # steps between rectangle searches, until the first success
    rectangle_steps: int = 20


@dataclass(frozen=True)
class FixedSizeSettings:
    # Per step. Few candidates are accepted after `early_steps`, so a step then evaluates more.
    early_candidates: int = 4
    late_candidates: int = 16
    exhaustive_late_candidates: int = 8  # without early stopping, where restarts are common
    early_steps: int = 50
    # The probabilities of each move. The remainder moves a unit to any position.
    recolor_probability: float = 0.08
    rescale_probability: float = 0.04
    local_probability: float = 0.6  # of a move next to a unit of the set
    exploration_queries: int = 150  # over which the last two rise from 0
    copy_probability: float = 0.6  # that a moved unit takes the values of another unit
    pair_probability: float = 0.35  # of a move of two adjacent units, if the model preprocesses
    ranked_pairs: int = 256  # tried in the order of their first-order gain, and then again
    competing_classes: int = 3  # whose gradients rank the pairs
    pair_flip_probability: float = 0.25  # of each value's bound, when a pair is tried again
    min_relative_decrease: float = 0.02  # of the margin, to count as progress
    stalled_queries_per_unit: int = 120  # without progress, before a restart
    swap_steps: int = 20  # after it, where it has reduced the size
    max_required_ratio: float = 3  # up to this multiple of a size in `at`, it always runs
    max_size: int = 256  # larger sets change too slowly, one unit at a time
    max_passes: int = 1600  # by default
    budget_fraction: float = 0.8  # of the rest of an explicit budget
    # By default an image stops, after `min_queries`, while its margin is above a fraction of the
    # clean one. It falls from `abort_margin` to 0 at `max_queries` for one size.
    min_queries: int = 200
    max_queries: int = 1350
    abort_margin: float = 0.6


@dataclass(frozen=True)
class OutlierProbeSettings:
    sample_count: int = 8
    sparse_fraction: float = 0.01  # of the units
    dense_amplitude: float = 0.25  # of the bounds
    max_ratio: float = 0.42  # of the root mean square logit changes


@dataclass(frozen=True)
class FilterProbeSettings:
    min_budget: int = 40  # remaining passes
    stride: int = 3  # of the lattice, which isolates its pixels in windows of up to 5 x 5
    test_amplitudes: tuple[int, int] = (8, 40)  # in 8-bit steps, compared with the bound
    min_blocked_fraction: float = 0.1  # of the values, for an image to count as filtered
    min_gain_ratio: float = 0.9  # of a response that counts as transmitted
    min_inset_fraction: float = 0.9  # of the blocked values, that must pass at 1 and 254
    bisection_steps: int = 7
    budget_fraction: float = 0.8  # of an explicit budget, for the search within these bounds


@dataclass(frozen=True)
class HideSettings:
    """Costs are in pixels. Tune these against newly trained detectors."""

    step_fraction: float = 0.46  # of a round's passes
    amplitude: int = 10  # in 8-bit steps: a perturbation that counts as one pixel, at most eps
    # Without this penalty, smooth regions fill with perturbations of 1 or 2, which SRM detects.
    l0_penalty: float = 0.5  # added to a changed pixel's count, times the map's odds
    map_weight: float = 3.0  # twice the quadratic cost of one `amplitude` where rho is 0.5
    map_exponent: float = 0.5  # of the odds, in that cost
    critic_weight: float = 16.0  # of a score shift of 1
    low_amplitude_stealth: float = 0.5  # scales these weights in a low-amplitude stage
    low_amplitude_contrast: float = 0.3  # scales the map's logits there
    neighbor_weights: tuple[float, float] = (0.135, 0.03)  # FLIP's, of an edge and a corner
    final_knee: float = 0.15  # in amplitudes, where the soft count is 0.5; it starts at 1 / this
    # Fractions of the steps.
    sharpen_from: float = 0.2
    sharpen_until: float = 0.85
    record_from: float = 0.5  # earlier perturbations are too dense to keep
    overshoot_from: float = 0.75  # later, the target margin of an unfooled image falls each step
    # Fractions of the clean margin.
    overshoot_growth: float = 0.04
    initial_overshoot: float = 0.004
    abort_margin: float = 0.1  # an image must have been below this by `record_from`
    warmup_steps: int = 3  # these aim for half of the margin
    loss_temperature: float = 3.0  # in logits, at the first step
    ema_decay: float = 0.8  # of the margin's gradient
    critic_gradient_decay: float = 0.5
    gradient_variance_decay: float = 0.8
    score_shift_decay: float = 0.7
    min_proximal_weight: float = 0.3  # the cost of a squared step
    variance_proximal_weight: float = 0.25  # added per standard deviation of the critics' gradient
    bisection_steps: int = 6  # on the logarithm of the multiplier
    bisection_radius: float = 0.7
    first_bisection_radius: float = 2.0  # in the first descent step
    max_log_multiplier: float = 12.0


@dataclass(frozen=True)
class Settings:
    schedule: ScheduleSettings = ScheduleSettings()
    grow: GrowSettings = GrowSettings()
    swap: SwapSettings = SwapSettings()
    anneal: AnnealSettings = AnnealSettings()
    trim: TrimSettings = TrimSettings()
    query: QuerySettings = QuerySettings()
    labels: LabelSettings = LabelSettings()
    fixed_size: FixedSizeSettings = FixedSizeSettings()
    filter_probe: FilterProbeSettings = FilterProbeSettings()
    outlier_probe: OutlierProbeSettings = OutlierProbeSettings()
    hide: HideSettings = HideSettings()


SETTINGS = Settings()
