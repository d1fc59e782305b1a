import collections
import os
import pickle
import re

import cora
import gat
import gcn
import numpy as np
import pytest
import sage
import scipy.sparse

from helpers import assert_close

pytestmark = [pytest.mark.promotes, pytest.mark.slow]

PAPERS, WORDS, CLASSES, TRAIN, FIRST_TEST = 700, 30, 3, 30, 600


@pytest.fixture
def papers(rng):
    """A paper's words say little about its class, but it cites only papers of its own."""
    labels = np.arange(PAPERS) % CLASSES
    is_typical = np.arange(WORDS) % CLASSES == labels[:, None]
    features = (rng.random((PAPERS, WORDS)) < np.where(is_typical, 0.3, 0.12)).astype(np.float32)
    cited = CLASSES * rng.integers(0, PAPERS // CLASSES, (PAPERS, 6)) + labels[:, None]
    return features, cited, labels, rng.permutation(np.arange(FIRST_TEST, PAPERS))


@pytest.fixture
def folder(papers, tmp_path):
    """The same in the publisher's layout, with the module names that its pickles have."""
    features, cited, labels, test = papers
    one_hot = np.eye(CLASSES, dtype=np.int32)[labels]
    contents = {
        "allx": scipy.sparse.csr_matrix(features[:FIRST_TEST]),
        "tx": scipy.sparse.csr_matrix(features[test]),
        "y": one_hot[:TRAIN],
        "ally": one_hot[:FIRST_TEST],
        "ty": one_hot[test],
        "graph": collections.defaultdict(list, enumerate(cited.tolist())),
    }
    for suffix, content in contents.items():
        data = pickle.dumps(content, 2).replace(b"scipy.sparse._csr", b"scipy.sparse.csr")
        (tmp_path / f"ind.cora.{suffix}").write_bytes(data.replace(b"numpy._core", b"numpy.core"))
    np.savetxt(tmp_path / "ind.cora.test.index", test, "%d")
    return tmp_path


def test_both_formats_give_the_graph(papers, folder):
    features, cited, labels, test = papers
    citations = np.stack([np.repeat(np.arange(PAPERS), 6), cited.ravel()])
    train, validation, csr = (
        np.arange(TRAIN),
        np.arange(TRAIN, 530),
        scipy.sparse.csr_array(features),
    )
    arrays = {f"x_{name}": getattr(csr, name) for name in ("data", "indices", "indptr", "shape")}
    splits = {"train_idx": train, "val_idx": validation, "test_idx": test}
    np.savez(folder / "cora.npz", edge_index=citations, labels=labels, **arrays, **splits)

    edges = np.eye(PAPERS)
    edges[*citations] = edges[*citations[::-1]] = 1
    shares = features / features.sum(axis=1, keepdims=True).clip(1)
    for path in (folder, folder / "cora.npz"):
        assert_close(tuple(cora.read_cora(path)), (shares, edges, labels, train, validation, test))


@pytest.mark.parametrize("example", [gcn, gat], ids=["gcn", "gat"])
def test_learns_from_the_citations(example, folder, capsys):
    example.main([str(folder), "--seeds=1", "--epochs=60", f"--plot={folder / 'plot.png'}"])
    accuracy = float(re.search(r"test accuracy ([\d.]+)%", capsys.readouterr().out)[1])
    assert accuracy > 90
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_sampled_model_learns_from_the_citations(folder, capsys):
    sage.main([str(folder), "--seeds=1"])
    assert float(re.search(r"test accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 90


def test_sampled_model_predicts_edges_within_communities(rng, tmp_path, capsys):
    """All nodes have about the same degree, so only the embeddings can tell."""
    sources = np.arange(4000) % 400
    targets = sources // 20 * 20 + rng.integers(0, 20, 4000)
    np.savetxt(tmp_path / "edges.txt", np.stack([sources, targets], axis=1), "%d")
    sage.main([str(tmp_path / "edges.txt"), "--edge-list", "--steps=150"])
    assert float(re.search(r"test AUC ([\d.]+)%", capsys.readouterr().out)[1]) > 90
    with pytest.raises(SystemExit, match="Cannot read the edge list"):
        sage.main([str(tmp_path / "missing.txt"), "--edge-list"])


@pytest.mark.parametrize(
    ("suffix", "content", "problem"),
    [
        ("graph", pickle.dumps(os.getcwd), "getcwd, which is not data"),
        ("tx", b"<!DOCTYPE html>", "invalid load key"),
        ("test.index", b"600\n601\n", "must list 600 to 699"),
    ],
)
def test_a_bad_file_ends_with_a_message(folder, suffix, content, problem):
    (folder / f"ind.cora.{suffix}").write_bytes(content)
    with pytest.raises(SystemExit, match=f"(?s){problem}.*github.com"):
        gcn.main([str(folder)])
