"""Class lists, and the mapping from labels to class indices."""

from pathlib import Path

import pytest
from data_fixtures import get_class_indices

from sparsegan.data import Source
from sparsegan.data.classes import build_class_mapping
from sparsegan.utils.errors import DataError


def make_source(*labels, names=None):
    return Source([""] * len(labels), [], {"label": list(labels)}, names)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "no\r\ngreat dane\r\n\r\n10\r\n"),
        ("c.txt", "Name\nno\nGreat_Dane\n10"),
        ("c.txt", "My classes\n\nclass\nno\ngreat dane\n10"),
        ("c.txt", "0 no\n1 great dane\n2 10"),
        ("c.txt", "1: no\n2: great dane\n3: 10"),
        ("c.txt", "n00000001 no, nay\nn00000002 dog, great dane\nn00000003 10"),
        ("c.csv", '"no",\n"great dane",\n"10",\n,\n'),
        ("c.csv", "Name;Index\ngreat dane;1\nno;0\n10;2"),
        ("c.csv", "sep=,\nRows,3\n\nid,name,count\n1.0,no,7\n2.0,great dane,7\n3.0,10,9"),
        ("c.csv", "name,remark\nno,short\ngreat dane,tall\n10,round"),
        ("c.txt", "# Exported: May\nname\nno\ngreat dane\n10"),
        ("c.txt", "{0: 'no, nay',\n 1: 'great dane',\n 2: '10'}"),
        ("c.tsv", "0\tno\n1\tgreat dane\n2\t10"),
        ("c.json", '[\n\t"no",\n\t"great dane",\n\t"10"\n]'),
        ("c.json", '{"0": "no", "1": "great dane", "2": "10"}'),
        ("c.json", '{"0": ["n1", "no"], "1": ["n2", "great_dane"], "2": ["n3", "10"]}'),
        ("c.json", '{"depth": 3, "id2label": {"0": "no", "1": "great dane", "2": "10"}}'),
        ("c.json", '[{"id": 2, "name": "10"}, {"id": 0, "name": "no"}, '
                   '{"id": 1, "name": "great dane"}]'),
        ("c.yaml", "great dane: 1\nno: 0\n10: 2"),
        ("c.yaml", "nc: 3\nnames: [no, great dane, 10]"),
    ],
)  # fmt: skip
def test_read_class_list_formats(name, text):
    Path(name).write_text(text)
    assert get_class_indices(make_source("10", "no", "great dane"), 3, classes_spec=name) == [
        2,
        0,
        1,
    ]


def test_read_single_line_class_list():
    Path("c.txt").write_text("cat, dog, frog\n")
    assert get_class_indices(make_source("frog", "cat"), 3, classes_spec="c.txt") == [2, 0]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("cat\ndog", "2 classes .* 3"),
        ("Animals\ncat\ndog\nfrog", r"4 classes \(Animals, .* 3"),
        ("cat,0\ndog,7", r"\[0, 2\].*\[0, 7\]"),
        ("cat,0\ndog,\nfrog,2", "line 2: .*index"),
        ("cat\ncat\ndog", "'cat' matches 2 .*c.txt"),
        ("cow\ndog\nfrog", "'cat' matches none .*c.txt"),
        ("\n", "names no classes"),
    ],
)
def test_reject_mismatched_class_list(text, pattern):
    Path("c.txt").write_text(text)
    with pytest.raises(DataError, match=pattern):
        get_class_indices(make_source("cat", "dog"), 3, classes_spec="c.txt")


def test_accept_partial_index_mapping():
    Path("c.json").write_text('{"cat": 281, "dog": 207}')
    assert get_class_indices(make_source("dog", "cat"), 1000, classes_spec="c.json") == [207, 281]


def test_map_names_to_indices():
    assert get_class_indices(make_source("n15075141", "n01440764"), 1000) == [999, 0]
    assert get_class_indices(make_source("n01440764"), 1001) == [1]
    assert get_class_indices(
        make_source("Great_Dane", "cat"), 3, ["cat", "x", "great dane, dog"]
    ) == [
        2,
        0,
    ]
    assert get_class_indices(make_source("2", "10"), 2, classes_spec="sorted") == [1, 0]
    for label, names in (("cat", None), ("crane", ["crane", "crane"])):
        with pytest.raises(DataError, match="--classes"):
            get_class_indices(make_source(label), 2, names)
    with pytest.raises(DataError, match=r"indices.*'n/a'"):
        get_class_indices(make_source("0", "n/a", "1"), 2)
    with pytest.raises(DataError, match="multi-label"):
        get_class_indices(make_source("cat|dog"), 2, ["cat", "dog"])


def test_missing_class_does_not_shift_indices():
    with pytest.raises(DataError, match=r"2 classes .* 3"):
        get_class_indices(make_source("a", "c"), 3, classes_spec="sorted")
    with pytest.raises(DataError, match=r"2 classes.* 3.*--label_offset 0"):
        get_class_indices(make_source("0", "1", names=["a", "c"]), 3)
    assert get_class_indices(make_source("0", "1", names=["a", "c"]), 3, ["a", "b", "c"]) == [0, 2]
    assert get_class_indices(make_source("0", "1", names=["a", "c"]), 3, offset=0) == [0, 1]


def test_require_option_for_imagenet_names():
    assert build_class_mapping(make_source("1"), 1000).get_names()[1] == "1"
    with pytest.raises(DataError, match="`imagenet`"):
        get_class_indices(make_source("goldfish"), 1000)
    assert get_class_indices(make_source("goldfish"), 1000, classes_spec="imagenet") == [1]


def test_offset_one_based_labels():
    assert get_class_indices(make_source("1", "3"), 3) == [0, 2]
    assert get_class_indices(make_source("1", "2"), 3) == [1, 2]
    assert get_class_indices(make_source("1", "2"), 3, offset=-1) == [0, 1]
    with pytest.raises(DataError, match="--label_offset -1"):
        get_class_indices(make_source("2", "3"), 3)


@pytest.mark.parametrize("label", ["14", "14.0", "14,00", "14E+00", "1.4e+01", "14.000000"])
def test_parse_spreadsheet_integers(label):
    assert get_class_indices(make_source(label), 20) == [14]
