import base64
from xml.etree import ElementTree

import numpy as np
import pytest

from nvfp4 import layout
from nvfp4.layout import _picture
from nvfp4.layout._names import BUILDERS
from tests.support import output_of, python


@pytest.fixture
def matplotlib():
    return pytest.importorskip("matplotlib")


def table(picture):
    return [line.split() for line in str(picture).splitlines()[2:]]


def test_both_views_as_text():
    codes = layout.nibbles(1, 4)
    assert table(codes.draw((0, 3))) == [["0", "1", "2", "3"], ["0", "0:n0", "0:n1", "1:n0", "*1:n1"]]
    assert table(codes.draw(view="storage"))[1] == ["0", "0,1", "0,0", "0,3", "0,2"]
    assert table(codes.draw(view="storage", label=[[0.5, 1, 1.5, 6]]))[1] == ["0", "1", "0.5", "6", "1.5"]
    assert table(layout.gate_up(2).draw())[1:] == [["gate", "0", "2"], ["up", "1", "3"]]
    assert table(layout.mma("a", "e2m1").draw(view="storage"))[15][1:3] == ["3,16-23", "11,16-23"]
    assert table(layout.mma("a", "e2m1").T.draw(view="storage"))[15][1:3] == ["16-23,3", "16-23,11"]
    assert table(layout.mma_scales("b", 1).draw(view="storage"))[1:3] == [["0", "0,0"], ["1", "."]]


def test_every_way_to_highlight():
    d = layout.mma()
    for highlight in ({"lane": 5}, d.where(lane=5), [(1, 2), (1, 3), (9, 2), (9, 3)]):
        starred = [cell for row in table(d.draw(highlight)) for cell in row if "*" in cell]
        assert starred == [f"*T5:r{register}" for register in range(4)]


def test_a_large_layout_shows_the_part_with_the_highlight_and_says_so():
    text = str(layout.wgmma("d", shape=(128, 256)).draw([(100, 200), (127, 0)]))
    assert "*T80:r228" in text
    assert "Rows 96-127 of 128. Columns 192-207 of 256. 1 more highlighted outside." in text


@pytest.mark.parametrize("name", BUILDERS)
def test_every_default_picture_has_labels(name):
    for view in ("matrix", "storage"):
        assert len(table(BUILDERS[name]().draw(view=view))) > 1


def test_the_image_has_the_maps_labels_and_colours_in_the_right_cells(matplotlib):
    figure = layout.scale_swizzle(rows=64).draw(color="block").figure()
    seen = {}
    for panel, axes in enumerate(figure.axes):
        colors = axes.collections[0].get_array()
        assert (colors == colors[0]).all() and len(np.unique(colors[0], axis=0)) == 4
        assert axes.get_yticklabels()[0].get_text() == str(32 * panel)
        for text in axes.texts:
            x, y = text.get_position()
            seen[32 * panel + int(y), int(x)] = int(text.get_text())
    assert seen == {(r, c): 16 * (r % 32) + 4 * (r // 32) + c for r, c in np.ndindex(64, 4)}


@pytest.mark.parametrize(
    "picture",
    [
        layout.mma("b", "e2m1").draw((3, 19)),
        layout.shared_memory().draw(view="storage"),
        layout.gate_up(4).draw(view="storage"),
    ],
    ids=repr,
)
def test_labels_fit_their_cells_and_contrast_with_them(matplotlib, picture):
    figure = picture.figure()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [text.get_window_extent() for text in axes.texts]
    assert all(box.count_overlaps(boxes) == 1 and axes.bbox.contains(*box.p0) for box in boxes)

    def luminance(color):  # as WCAG 2 defines it
        rgb = np.array(matplotlib.colors.to_rgb(tuple(color) if np.ndim(color) else color))
        return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4) @ [
            0.2126,
            0.7152,
            0.0722,
        ]

    for text in axes.texts:
        x, y = text.get_position()
        behind = axes.collections[0].get_array()[int(y), int(x)]
        assert (luminance(behind) + 0.05) / (luminance(text.get_color()) + 0.05) >= 4.5


def test_a_highlight_outlines_its_register_and_underlines_its_nibble(matplotlib):
    (axes,) = layout.mma("b", "e2m1").draw((3, 19)).figure().axes
    corners = np.concatenate(axes.collections[-1].get_segments())
    assert (corners.min(0).tolist(), corners.max(0).tolist()) == ([16, 3], [24, 4])
    assert [(bar.get_x(), bar.get_width(), int(bar.get_y())) for bar in axes.patches] == [(19, 1, 3)]


def test_notebooks_and_files_get_opaque_images(matplotlib, tmp_path):
    from matplotlib import image, style

    codes = layout.nibbles(1, 4)
    with style.context("dark_background"):
        data, _ = codes._repr_mimebundle_()
    (tmp_path / "shown.png").write_bytes(base64.b64decode(data["image/png"]))
    pixels = image.imread(tmp_path / "shown.png")
    assert (pixels[..., 3] == 1).all()
    assert (pixels[[0, -1]] == 1).all() and (pixels[:, [0, -1]] == 1).all()  # so nothing is clipped
    codes.save(tmp_path / "saved.png")
    np.testing.assert_array_equal(image.imread(tmp_path / "saved.png"), pixels)
    codes.save(tmp_path / "saved.svg")
    assert ElementTree.parse(tmp_path / "saved.svg").getroot().tag.endswith("svg")


def test_without_matplotlib_there_is_text(monkeypatch, tmp_path):
    monkeypatch.setattr(_picture, "find_spec", lambda name: None)
    assert "T5:r0" in layout.mma()._repr_mimebundle_()["text/plain"]
    with pytest.raises(RuntimeError, match=r"install nvfp4\[notebooks\]"):
        layout.mma().save(tmp_path / "a.png")


def test_nothing_heavy_is_imported():
    code = (
        "import sys; from nvfp4 import layout; str(layout.epilogue('sm90').draw());"
        "print([name for name in ('numba', 'torch', 'matplotlib', 'cuda') if name in sys.modules])"
    )
    assert output_of(python("-c", code)) == "[]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"highlight": (16, 0)}, "m=16 is out of range"),
        ({"highlight": np.ones((8, 2), bool)}, r"a boolean mask of shape \(16, 8\)"),
        ({"highlight": 5}, "pass a \\(row, column\\)"),
        ({"view": "side"}, "view='side' is unknown"),
        ({"rows": (0, 17)}, r"rows\[1\]=17 .* to 16"),
        ({"columns": 4}, "columns=4 is not a span"),
        ({"color": "bank"}, "field='bank' is unknown"),
        ({"color": np.full((16, 8), 0.5)}, "color holds float64"),
        ({"label": "{bank}"}, r"it may use \{m\}, \{n\}, \{lane\}"),
        ({"label": [1, 2]}, "one value a cell"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layout.mma().draw(**options)


def test_a_file_needs_a_known_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"end it in \.png"):
        layout.mma().save(tmp_path / "picture")
