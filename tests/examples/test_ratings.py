import gzip

import pytest
from ratings import read_ratings

CLEAN = "userId,movieId,rating,time\n" + "".join(f"{n % 3},0{n},{n / 2},9\n" for n in range(12))


def read(tmp_path, content, name="ratings.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_ratings(tmp_path / name)[["user", "item", "rating"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.upper(),
        "Ratings by user, 2024\n\n" + CLEAN,
        CLEAN.replace("9\n", "9\n\n") + ",,,\n\n",
        CLEAN.replace("userId,movieId", '"User ID","item_id"'),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    assert read(tmp_path, text) == [[str(n % 3), f"0{n}", n / 2] for n in range(12)]


def test_gzip(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "r.csv.gz") == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.split("\n", 1)[1], "no header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("Title\n" + CLEAN.replace(",", ";").replace(".", ","), "line 3 has .*'0,0'"),
        (CLEAN.replace(".", ","), "Expected 4 fields in line 2"),
        (CLEAN + "1,,3\n", "line 14"),
        (CLEAN.replace("time", "score"), "keep only one"),
        ("user,item,rating\n", "there are 0 ratings"),
    ],
)
def test_the_message_names_the_cause(content, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"ratings\.csv.*{cause}"):
        read(tmp_path, content)
