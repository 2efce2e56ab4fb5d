import linecache
from pathlib import Path

import pytest
import torch
from torch import nn

from sparsegan.attacks import GreedySwap
from sparsegan.utils.code import hash_code, is_same_code, list_referenced_objects
from sparsegan.utils.usercode import import_object

SOURCE = """
import dataclasses, torch
LIMIT, CALL_COUNT = 0.97, 0
SCALES, BOUNDS, CACHE, LOG = [1.0, [2.0]], {"low": 0.1, "names": {"a", "b"}}, {}, []
def record_call(x, sizes=[]):
    global CALL_COUNT
    CALL_COUNT += 1
    sizes.append(len(x))
    LOG.append(len(CACHE))
@torch.no_grad()
def defend(x):
    return x.clamp(1 - LIMIT, LIMIT)
@dataclasses.dataclass
class Options:
    gain: float
class Base(torch.nn.Module):
    def forward(self, x):
        return x * 7
class Net(Base):
    depth: int = 5
    sides = [3, 5]
    def __init__(self, weights, options):
        super().__init__()
        self.scale, self.calls, self.weights, self.options = 1.0, 0, weights, options
        self.shifts, self.history, self.cache = [], {}, CACHE
        self.shifts.append(0.25)
    def forward(self, x):
        record_call(x)
        self.calls += 1
        self.cache[len(x)] = self.history[len(x)] = len(LOG)
        return super().forward(defend(x).clamp(BOUNDS["low"])) * SCALES[0] + self.shifts[0]
def build():
    return Net([0.5, 0.6], Options(1.5))
def unused(x):
    return x.round()
"""
FUNCTION_EDITS = [
    ("def record_call(x, ", "# A comment.\n\ndef record_call( x , ", True),
    ("def unused", "def other(): pass\ndef unused", True),
    ("x.round()", "x", True),
    ("clamp(1 -", "clamp(1 +", False),
    ("x * 7", "x * 8", False),
    ("0.25", "0.26", False),
    ("1.0, 0,", "1.1, 0,", False),
    ("= 5", "= 6", False),
    ("[3, 5]", "[3, 7]", False),
]
SOURCE_EDITS = [
    ("def defend(x):", 'def defend(x):\n    """A docstring."""', True),
    ('{"a", "b"}', '{"b", "a"}', True),
    ('{"a", "b"}', '{"a", "c"}', False),
    ("0.97", "0.96", False),
    ("[2.0]", "[2.5]", False),
    ("[1.0, [2.0]]", "[1.0, [], 2.0]", False),
    ("0.1", "0.2", False),
    ("[0.5, 0.6]", "[0.5, 0.7]", False),
    ("Options(1.5)", "Options(1.6)", False),
]


def import_from_file(source, name, attribute="build"):
    Path(f"{name}.py").write_text(source)
    return import_object(f"{name}.py:{attribute}")


def import_without_source(source, name, attribute="build"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace[attribute]


def import_from_notebook_cell(source, name):
    linecache.cache[f"<{name}>"] = len(source), None, source.splitlines(True), f"<{name}>"
    return import_without_source(source, name)


@pytest.mark.parametrize(
    ("import_source", "old", "new", "is_same"),
    [
        *((import_from_file, *edit) for edit in FUNCTION_EDITS + SOURCE_EDITS),
        *((import_without_source, *edit) for edit in FUNCTION_EDITS),
        (import_from_notebook_cell, "[2.0]", "[2.5]", False),
        (import_from_notebook_cell, "x.round()", "x", True),
    ],
)
def test_hash_covers_reachable_code_and_constants_but_not_state(
    import_source, old, new, is_same, monkeypatch
):
    assert old in SOURCE
    monkeypatch.setattr(linecache, "cache", {})
    first, second = import_source(SOURCE, "a")(), import_source(SOURCE.replace(old, new), "b")()
    second(torch.zeros(2))
    assert is_same_code(hash_code(first), hash_code(second)) == is_same


def test_editing_the_file_of_a_hashed_model_does_not_change_its_hash():
    model = import_from_file(SOURCE, "a")()
    expected = hash_code(model)
    Path("a.py").write_text("\n" + SOURCE.replace("x * 7", "x * 8"))
    assert hash_code(model) == expected


def test_lambdas_on_one_line_have_different_hashes():
    first, second = import_from_file("pair = lambda x: x + 1, lambda x: x + 2", "a", "pair")
    assert hash_code(first) != hash_code(second)


@pytest.mark.parametrize("value", [torch.relu, len, nn.Linear(1, 1), GreedySwap])
def test_library_and_c_code_has_no_hash(value):
    assert hash_code(value) is None


def test_hashes_of_different_schemes_are_not_compared():
    assert is_same_code("3.14:aa", hash_code(lambda: 1))
    assert not is_same_code("3.14:aa", "3.14:ab")


@pytest.mark.parametrize(
    "body",
    [
        "return second(x) if first(x) else x.third",
        "return [second(y) for y in first(x)]",
        "third = sum(first(y) for y in x); return second(third)",
    ],
)
def test_referenced_globals_are_listed_in_the_order_of_evaluation(body):
    source = f"third, second, first = 3, 2, 1\ndef function(x):\n    {body}"
    assert list_referenced_objects(import_from_file(source, "a", "function")) == [1, 2]
