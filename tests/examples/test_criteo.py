import numpy as np
import pytest
from criteo import read_log

ROW = "\t".join(["1", "", *["-2"] * 12, "0e5", *[""] * 25]) + "\n"


def read(tmp_path, text):
    (tmp_path / "log").write_text(text, "utf-8")
    return read_log(tmp_path / "log", 100)


@pytest.mark.parametrize(
    "text",
    [
        2 * ROW,
        "\ufeff" + 2 * ROW.replace("\n", "\r\n") + "\r\n",
        2 * ROW.replace("\n", "\t\n"),
        2 * ROW.replace("1", "1.0"),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    rows = read(tmp_path, text).to_numpy().tolist()
    np.testing.assert_equal(rows, 2 * [[1, np.nan, *[-2] * 12, "0e5", *[""] * 25]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROW + ROW[:-3], "row 2, C25 is cut off"),
        (ROW + ROW.replace("-2", "1.234"), "row 2, I2 is '1.234'"),
        (ROW.replace("1", "label") + ROW, "row 1, label is 'label'"),
        (ROW.replace("\t", ","), "1 columns"),
    ],
)
def test_the_message_names_the_cause(text, cause, tmp_path):
    with pytest.raises(SystemExit, match=f"log: .*{cause}"):
        read(tmp_path, text)
