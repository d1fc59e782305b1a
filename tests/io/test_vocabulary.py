import numpy as np
import pyarrow as pa
import pytest

from jsparse import io


def test_lookup_of_a_tensor():
    vocabulary = io.Vocabulary(["red", "a\0"], num_oov_buckets=1000)
    ids = vocabulary.lookup(io.string_split(["a\0 a", "", "red é a"]))
    assert ids.shape == (3, 3) and len(vocabulary) == 1002
    assert ids.values.tolist() == [1, 2 + 939, 0, 2 + 25, 2 + 939]


def test_without_buckets_an_unknown_token_is_padding():
    vocabulary = io.Vocabulary([2**40, 7], num_oov_buckets=0)
    assert vocabulary.lookup(np.array([[7, 8], [2**40, 7]])).tolist() == [[1, -1], [0, 1]]
    assert vocabulary.lookup([]).shape == (0,)
    assert io.Vocabulary([], 0).lookup(["a", None]).tolist() == [-1, -1]


def test_counting_leaves_out_padding_and_rare_tokens():
    words = io.pad_batch(io.string_split(["c b d", "b c a c"]), capacity=32).data
    assert io.Vocabulary.from_data(words).tokens == (b"c", b"b", b"a", b"d")
    assert io.Vocabulary.from_data(words, min_count=2).tokens == (b"c", b"b")
    assert io.Vocabulary.from_data([None]).tokens == ()


@pytest.mark.parametrize("container", [list, pa.array, lambda x: pa.chunked_array([x, x])])
def test_counting_in_lists_of_64_bit_ids(container):
    lists = container([[2**60 + 1, None, 7], None, [2**60 + 1]])
    assert io.Vocabulary.from_data(lists).tokens == (b"%d" % (2**60 + 1), b"7")


@pytest.mark.parametrize(
    ("tokens", "message"), [(["a", b"a"], "twice"), (["a", None], "missing"), ("ab", "a list")]
)
def test_bad_tokens(tokens, message):
    with pytest.raises((TypeError, ValueError), match=message):
        io.Vocabulary(tokens)


def test_version_1_loads_and_is_what_is_saved(fixtures, tmp_path):
    vocabulary = io.Vocabulary.load(fixtures / "vocabulary_v1.json")
    assert vocabulary.lookup(["é", b"\xff", "red", "blue"]).tolist() == [1, 2, 0, 3]
    vocabulary.save(tmp_path / "again")
    again = io.Vocabulary.load(tmp_path / "again")
    assert (again.tokens, again.num_oov_buckets) == ((b"red", "é".encode(), b"\xff"), 5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3.*Upgrade"),
        ("]\n}", "", "line 10"),
        ('"red"', "7", "list of strings"),
        ("jsparse.io", "other", "not a saved"),
    ],
)
def test_a_damaged_file_is_named(old, new, message, fixtures, tmp_path):
    (tmp_path / "v").write_text((fixtures / "vocabulary_v1.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"v: .*{message}"):
        io.Vocabulary.load(tmp_path / "v")


@pytest.mark.parametrize("buckets", [0, 1, 3])
def test_an_extended_vocabulary_moves_no_id(buckets, tmp_path):
    old = io.Vocabulary(["a", "7"], buckets)
    new = old.extended(["b", "a", None, "b"]).extended([8, 7])
    new.save(tmp_path / "tokens.json")
    for vocabulary in (new, io.Vocabulary.load(tmp_path / "tokens.json")):
        for unchanged in (["a", "7", "x", "y", "z"], np.arange(9, 30), [7, None]):
            assert vocabulary.lookup(unchanged).tolist() == old.lookup(unchanged).tolist()
        assert vocabulary.lookup(["b", "8"]).tolist() == [len(old), len(old) + 1]
        assert vocabulary.lookup([8]).tolist() == [len(vocabulary) - 1] == [len(old) + 1]


def test_a_file_with_added_tokens_opens(tmp_path):
    (tmp_path / "tokens.json").write_text(
        '{"format": "jsparse.io.Vocabulary", "version": 2, "num_oov_buckets": 1, "num_added": 1, '
        '"tokens": ["a", "b"]}'
    )
    assert io.Vocabulary.load(tmp_path / "tokens.json").lookup(["a", "x", "b"]).tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integers_get_the_ids_of_their_decimal_strings(rng, dtype, implementation):
    edges = [-1, 0, 2**64 - 1, 2**63, -(2**63), 2**64, "07", "+5", "-0", "5\n", "x"]
    tokens = [*map(str, edges), *map(str, rng.permutation(np.arange(8, 3000))[:1500])]
    ids = np.append(rng.integers(-9, 3000, 4000), [-1, 0, 5, 7, -(2**63)]).astype(dtype)
    for vocabulary in (io.Vocabulary(tokens, 4), io.Vocabulary(tokens[11:], 0), io.Vocabulary([])):
        expected = vocabulary.lookup(list(map(str, ids)), padding=7)
        np.testing.assert_array_equal(vocabulary.lookup(ids, padding=7), expected)
        np.testing.assert_array_equal(vocabulary.lookup(pa.array(ids), padding="7"), expected)


def test_version_2_loads(fixtures):
    vocabulary = io.Vocabulary.load(fixtures / "vocabulary_v2.json")
    assert vocabulary.lookup(["red", "mauve", "blue"]).tolist() == [0, 1, 2]
