import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn import PathKernelClassifier
from pathkernel.tabular.bitmaps import levels_of, open_image, picture, thumbnail
from pathkernel.tabular.reading import read_labelled, read_new
from pathkernel.tabular.style import Style
from tests.sklearn.data import reviews, stripes

IMAGES, LABELS = stripes(16)


def save_images(folder, names):
    for image, name in zip(IMAGES, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)


def new(path, kinds, target=None):
    return read_new(path, kinds, target=target, classes=["across", "down"], style=Style(), fallback=Style())


def test_splits_are_no_classes_and_only_the_training_split_is_learned_from(tmp_path):
    folders = [f"train/{label}" for label in LABELS[:12]] + ["val/across", "val/down", "test", "test"]
    save_images(tmp_path, [f"archive/{folder}/{number}.jfif" for number, folder in enumerate(folders)])
    data = read_labelled(tmp_path, target=None)
    assert data.rows.labels.tolist() == ["across"] * 6 + ["down"] * 6
    assert "'val'" in data.notes[-1]
    assert read_labelled(tmp_path, target=None, all_splits=True).splits.tolist() == ["train"] * 12 + ["validation"] * 2
    assert new(tmp_path, {"image": "image"}).rows.labels.tolist()[:3] == [None, None, "across"]


def test_a_class_called_train_is_no_split(tmp_path):
    save_images(tmp_path, [f"{name}/{number}.png" for number, name in enumerate(["train", "bus"] * 8)])
    assert set(read_labelled(tmp_path, target=None).rows.labels) == {"train", "bus"}


def test_a_folder_of_texts_has_a_subfolder_for_each_class(tmp_path):
    texts, moods = reviews(20)
    for number, (text, mood) in enumerate(zip(texts, moods, strict=True)):
        (tmp_path / mood).mkdir(exist_ok=True)
        (tmp_path / mood / f"{number}.txt").write_text(text + "\n")
    data = read_labelled(tmp_path, target=None)
    assert dict(zip(data.table["text"], data.rows.labels, strict=True)) == dict(zip(texts, moods, strict=True))
    assert new(tmp_path / moods[0] / "0.txt", {"text": "text"}).table["text"].tolist() == texts[:1]


@pytest.mark.parametrize("prefix", ["photos/", "photos\\", ""])
def test_images_that_a_table_names_are_opened(tmp_path, prefix):
    save_images(tmp_path, [f"photos/{number}.png" for number in range(16)])
    (tmp_path / "photos/3.png").unlink()
    pd.DataFrame({"file": [f"{prefix}{n}.png" for n in range(16)], "label": LABELS}).to_csv(
        tmp_path / "labels.csv", index=False
    )
    data = read_labelled(tmp_path / "labels.csv", target="label")
    assert data.rows.names == [2, 3, 4, *range(6, 18)]
    assert "3.png" in data.notes[0]
    assert [picture(stored).size for stored in data.rows.thumbnails[:3]] == [image.size for image in IMAGES[:3]]
    assert data.table["file"].iloc[0] == tmp_path / "photos/0.png"
    assert new(tmp_path / "labels.csv", {"file": "image"}, "label").table.equals(data.table)
    with pytest.raises(PathKernelError, match=r"If the labels are in .*labels\.csv"):
        read_labelled(tmp_path, target=None)


def test_images_inside_a_parquet_file_are_opened(tmp_path):
    save_images(tmp_path, [f"{number}.png" for number in range(16)])
    images = [{"bytes": (tmp_path / f"{number}.png").read_bytes(), "path": None} for number in range(16)]
    pd.DataFrame({"image": images, "label": LABELS}).to_parquet(tmp_path / "data.parquet")
    data = read_labelled(tmp_path / "data.parquet", target="label")
    model = PathKernelClassifier(steps=1, calibrate=False, record=False).fit(data.table, data.rows.labels)
    assert model.columns_ == {"image.bytes": "image"}


def test_the_names_of_images_that_are_not_there_are_not_learned(tmp_path):
    table = pd.DataFrame({"file": [f"{label}{n}.png" for n, label in enumerate(LABELS)], "x": range(16), "y": LABELS})
    table.to_csv(tmp_path / "data.csv", index=False)
    data = read_labelled(tmp_path / "data.csv", target="y")
    assert list(data.table) == ["x"]
    assert "'across0.png', that are not beside" in data.notes[0]
    with pytest.raises(PathKernelError, match="--type 'file=text'"):
        read_labelled(tmp_path / "data.csv", target="y", ignore=["x"])


@pytest.mark.parametrize(
    ("name", "white", "dtype"),
    [("a.pgm", 65535, "i4"), ("a.png", 4095, "u2"), ("a.tif", 65535, "i4"), ("a.tif", 1, "f4"), ("a.tif", 9e5, "f4")],
)
def test_images_of_high_bit_depth_keep_their_shades(tmp_path, name, white, dtype):
    ramp = np.tile(np.linspace(0, 1, 64), (64, 1))
    bright, dark = tmp_path / name, tmp_path / f"dark-{name}"
    Image.fromarray((ramp * white).astype(dtype)).save(bright)
    Image.fromarray((ramp * white / 4).astype(dtype)).save(dark)
    levels = levels_of([bright, dark])
    np.testing.assert_allclose(np.asarray(open_image(bright, 64, levels))[..., 0], 255 * ramp, atol=1)
    np.testing.assert_allclose(np.asarray(open_image(dark, 64, levels))[..., 0], 64 * ramp, atol=1.1)
    np.testing.assert_allclose(np.asarray(picture(thumbnail(bright)))[..., 0], 255 * ramp, atol=5)


def test_heic_is_refused_by_name(tmp_path):
    (tmp_path / "photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(PathKernelError, match="is HEIC, which cannot be read"):
        new(tmp_path, {"image": "image"})
