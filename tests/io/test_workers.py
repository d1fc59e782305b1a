import subprocess
import sys

# Starting a back end is what hangs in a forked worker. Here it raises instead.
PROGRAM = """
import sys, jax
from jsparse import io
assert not {"pyarrow", "sklearn", "farmhash", "google_crc32c", "tensorflow"} & set(sys.modules)
jax.config.update("jax_platforms", "none_such")

io.write_tfrecord("a.zlib", [io.serialize_example({"words": ["a"]})])
(batch,) = io.read_examples("a.zlib", {"words": io.VarLenFeature(bytes, num_buckets=1000)}, 2)
assert io.collate(io.unbatch(batch)).data["words"].values.tolist() == [939]
words = io.string_split(["a b"])
assert io.batches(io.Vocabulary.from_data(words).lookup(words), 2)[0].data.values.tolist() == [0, 1]

matrix = io.from_arrow([[1.5], [None, 2.5]])
io.save("a", matrix), io.write_npz("b", matrix), io.write_matrix_market("c", matrix)
io.write_svmlight("d", matrix, [0, 1])
for read in [
    io.load("a", on_host=True),
    io.read_npz("b", on_host=True),
    io.read_matrix_market("c", on_host=True),
    io.read_svmlight("d", on_host=True)[0],
    io.deserialize_many_sparse(io.serialize_many_sparse(matrix), matrix.dtype),
]:
    assert (read.indices.dtype, read.dtype, read.shape) == ("int32", "float32", (2, 2))
    assert (read.indices.tolist(), read.values.tolist()) == ([[0, 0], [1, 1]], [1.5, 2.5])
"""


def test_a_pipeline_starts_no_back_end_and_the_import_needs_no_extra(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, cwd=tmp_path)
