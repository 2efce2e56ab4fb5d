"""Reading label files."""

from pathlib import Path

import pytest
from data_fixtures import get_class_indices, open_spec, save_image

from sparsegan.utils.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na/x 1.png,2\na/y.png,10\n",
        "\ufeffFile;Label\r\na/x 1.png;2\r\n;\r\n\r\na/y.png;10\r\n",
        "My labels, by name\n\nFILE NAME\tCLASS\na\\x 1.png\t2.0\n.\\a\\y.png\t10\n",
        "sep=;\nlabel;notes;path\n2;one, two;a/x 1.png\n10;;a/y.png",
        '"file","label",,\n"a/x 1.png", 2 ,,\n"a/y.png",10,,\n',
        "a/x 1.png,2\na/y.png,10\n",
        '"a/x 1.png" 2\na/y.png 10\n',
        "id_code,diagnosis,Remarks\na/x 1,2,blurred\na/y,10,\nTotal,12,\n",
        "id_code,diagnosis\na/x 1,2\na/y,10\n",
        "Labels\nExported;May\n\ngrade;scan\n2;a/x 1\n10;a/y\n",
        "id,photo,width,class\n7,a/x 1.png,4,2\n8,a/y.png,4,10\n",
        "```csv\nfile,label\na/x 1.png,2\nfile,label\na/y.png,10\n```\n",
        "file,label,split\na/x 1.png,2,test\nmissing.png,1,train\na/y.png,10,test\n",
        ",image,label\n0,a/X 1.PNG,2\n1,a/y,10\n",
    ],
)
def test_read_label_file_dialects(text):
    save_image("a/x 1.png")
    save_image("a/y.png")
    Path("labels.csv").write_bytes(text.encode())
    for spec in ("labels.csv", "."):
        source = open_spec(spec)
        assert list(source.items) == [Path("a/x 1.png"), Path("a/y.png")]
        assert get_class_indices(source, 11) == [2, 10]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (b"file,label\nx.png,\n", "line 2: x.png has no label"),
        (b"file,label\nx.png,1\nx.png,2\n", "line 3: x.png is listed twice"),
        (b"file,label\nx.png,1\nX,1\n", "line 3: X is listed twice"),
        (b"file,label\nx.png,1,5\n", "line 2: more cells"),
        (b"file,kind,age\nx.png,1,40\n", "kind, age .*--label_column"),
        (b"file,class,category\nx.png,1,a\ny.png,2,a\n", "--label_column"),
        (b"photo,mask,label\nx.png,y.png,1\n", "photo, mask.*--image_column"),
        (b"file,a,b\nx.png,1,0\ny.png,1,1\n", "image 2 .* multi-label"),
        (b"file,a,b\nx.png,0,0\ny.png,0,1\n", "image 1 .* multi-label"),
        (b"file,label\nx.png,3\ny.png,1 4\n", "'1 4'.* multi-label"),
        (b"a,b\n1,2\n", "no `file` column.*--root"),
        (b"file,label\nmissing.png,1\n", "--root"),
        (b"file,label\n", "no images"),
        (b"file,label\n\xe9.png,1\n", "UTF-8"),
    ],
)
def test_reject_invalid_label_files(text, pattern):
    save_image("x.png")
    save_image("y.png")
    Path("l.csv").write_bytes(text)
    with pytest.raises(UserError, match=pattern):
        open_spec("l.csv")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("image,MEL,NV,BCC\nx,0.0,0.0,1.0\ny,1.0,0.0,0.0", {}),
        ("image;0;1;2\nx;0;0;1\ny;1;0;0", {}),
        ('image,label\nx,"[0, 0, 1]"\ny,"[1, 0, 0]"', {}),
        ("image,age,A,B,C\nx,40,0,0,1\ny,7,1,0,0", {"label_column": "a,b,c"}),
        ("image,age,Dx\nx,40,2\ny,7,0", {"label_column": "dx"}),
        ("mask,scan,label\ny,x,2\nx,y,0", {"image_column": "scan"}),
        ("image,label,set\nx,2,train\nz,1,test\ny,0,train", {"split": "train"}),
        ("image,label,set\nx,2,train\ny,0,test", {"split": "all"}),
        ("image,label\nx,3\ny,1", {}),
    ],
)
def test_read_column_layouts(text, options):
    save_image("images/x.jpg")
    save_image("images/y.jpg")
    Path("l.csv").write_text(text)
    source = open_spec("l.csv", **options)
    assert (source.ids, get_class_indices(source, 3)) == (["x", "y"], [2, 0])


def test_distinguish_integer_file_names_from_labels():
    for index in range(1, 4):
        save_image(f"train/{index}.png")
    Path("l.csv").write_text("kind,scan\n1,1\n1,2\n2,3")
    source = open_spec("l.csv", root="train")
    assert (source.ids, source.columns["label"]) == (["1", "2", "3"], ["1", "1", "2"])


def test_match_unicode_normal_forms():
    save_image("caf\u00e9.png")
    Path("l.csv").write_text("file,label\ncafe\u0301.png,1", encoding="utf-8")
    assert open_spec("l.csv").items[0].is_file()


def test_read_imagenet_solution_file():
    save_image("ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_00048981.JPEG")
    Path("LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nILSVRC2012_val_00048981,n01443537 85 1 499 272\n"
    )
    source = open_spec("LOC_val_solution.csv")
    assert source.items[0].is_file()
    assert get_class_indices(source, 1000) == [1]
