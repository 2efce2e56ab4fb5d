"""Parse a grid's config: models, attacks, seeds, and the options that all runs share."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sparsegan.config.parser import split_command
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.files import read_text

type Options = dict[str, Any]  # of `sparsegan attack`, with dotted keys


@dataclass
class GridFile:
    shared: Options
    models: dict[str, Options]  # by display name
    attacks: dict[str, list[Options]]  # one variant for each size in `pixels`
    excluded_attacks: dict[str, list[str]]  # by model, from `without`
    seeds: list[int]
    then: list[list[str]]  # commands to run on each finished run


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which YAML would silently keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1 and key != "<<":
                raise ConfigError(f"The config has the duplicate key {key}.")
        return super().construct_mapping(node, deep)


def read_grid(path: Path) -> GridFile:
    try:
        return parse_grid(yaml.load(read_text(path), _UniqueKeyLoader))
    except yaml.YAMLError as error:
        raise ConfigError(f"Cannot read {path}: {' '.join(str(error).split())}") from error


def parse_grid(config: Any) -> GridFile:
    if not isinstance(config, dict):
        raise ConfigError(
            f"config: expected a mapping with `models` and `attacks`, got {type(config).__name__}."
        )
    for key in ("model", "attack"):
        if key in config:
            raise ConfigError(f"A grid expects the key `{key}s`, got `{key}`.")
    shared = dict(config)
    models = _parse_entries(shared.pop("models", None), "model")
    attacks = _parse_entries(shared.pop("attacks", None), "attack")
    excluded_attacks = {}
    for name, options in models.items():
        excluded = excluded_attacks[name] = list(map(str, _to_list(options.pop("without", []))))
        if not set(excluded) < set(attacks):
            raise ConfigError(
                f"{name}: `without` expects a proper subset of {list(attacks)}, got {excluded}."
            )
        for key in options:
            if str(key).startswith(("attack", "trainer")):
                raise ConfigError(f"{name}: {key} cannot differ between the models of a grid.")
    seeds = _to_list(shared.pop("seeds", [0]))
    if not (all(isinstance(seed, int) and seed >= 0 for seed in seeds) and _are_distinct(seeds)):
        raise ConfigError(f"seeds: expected distinct integers >= 0, got {seeds}.")
    then = [split_command(str(line)) for line in _to_list(shared.pop("then", []))]
    return GridFile(
        flatten_options(shared),
        {name: flatten_options(options) for name, options in models.items()},
        {name: _list_variants(name, options) for name, options in attacks.items()},
        excluded_attacks,
        seeds,
        then,
    )


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_distinct(values: list[Any]) -> bool:
    return 0 < len(values) == len(set(map(str, values)))


def _parse_entries(entries: Any, kind: str) -> dict[str, Options]:
    """Parse a list of specs, or a mapping from display names to specs or options."""
    if entries and isinstance(entries, dict):
        pairs = [(str(name), entry) for name, entry in entries.items()]
    elif entries and all(isinstance(spec, str) for spec in _to_list(entries)):
        pairs = [(_get_display_name(spec), spec) for spec in _to_list(entries)]
    else:
        raise ConfigError(
            f"`{kind}s`: expected a list of specs or a mapping from names, got {entries!r:.80}."
        )
    options_by_name, names_by_directory = {}, dict[str, str]()
    for name, entry in pairs:
        directory = make_directory_name(name).lower()
        if directory in names_by_directory:
            raise ConfigError(
                f"The {kind}s {names_by_directory[directory]} and {name} have the same directory "
                "name. Rename one."
            )
        names_by_directory[directory] = name
        options = {kind: entry} if isinstance(entry, str) else entry or {}
        if not isinstance(options, dict):
            raise ConfigError(f"{name}: expected a spec or a mapping, got {entry!r:.80}.")
        options_by_name[name] = {kind: name, **options}
    return options_by_name


def _get_display_name(spec: str) -> str:
    """
    >>> [_get_display_name(x) for x in ("timm:resnet18.a1_in1k", "a/mine.py:build", "a/best.onnx")]
    ['resnet18', 'build', 'best']
    """
    return Path(spec.rpartition(":")[2]).name.partition(".")[0] or spec


def make_directory_name(name: str) -> str:
    return re.sub(r"[^\w+=-]+", "_", name)[:60] or "_"


def flatten_options(options: Options) -> Options:
    """Replace the mappings `wandb` and `trainer` by dotted keys, so that they merge key by key."""
    if "out" in options:
        raise ConfigError("A grid's config does not accept `out`. Set --out.")
    flattened = {str(key): value for key, value in options.items()}
    for group in ("wandb", "trainer"):
        if isinstance(flattened.get(group), dict):
            flattened |= {f"{group}.{key}": value for key, value in flattened.pop(group).items()}
    return flattened


def _list_variants(name: str, entry: Options) -> list[Options]:
    """Return options for each size in `pixels`. `entry` may use `class_path` and `init_args`."""
    merged = {**entry, **(entry.get("init_args") or {})}
    arguments = {
        str(key).removeprefix("attack."): value
        for key, value in merged.items()
        if key not in ("attack", "class_path", "init_args")
    }
    if "seed" in arguments:
        raise ConfigError(f"{name}: a grid's attack does not accept `seed`. Set `seeds`.")
    sizes = _to_list(arguments.get("pixels"))
    if not _are_distinct(sizes):
        raise ConfigError(f"{name}: `pixels` expects distinct sizes, got {sizes}.")
    options = {f"attack.{key}": value for key, value in arguments.items()}
    options["attack"] = merged.get("class_path", merged["attack"])
    return [options if size is None else options | {"attack.pixels": size} for size in sizes]
