import re

import inverse_poisson
import pytest

pytestmark = pytest.mark.promotes


def test_recovers_the_field_and_plots_it(tmp_path, capsys):
    inverse_poisson.main(["--side=18", "--steps=150", f"--output={tmp_path / 'plot.png'}"])
    # The first guess has an error of 1.
    assert float(re.search(r"conductivity ([\d.]+);", capsys.readouterr().out)[1]) < 0.2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_folder_is_reported_before_the_work(tmp_path, capsys):
    with pytest.raises(SystemExit):
        inverse_poisson.main([f"--output={tmp_path / 'missing' / 'plot.png'}"])
    assert "does not exist" in capsys.readouterr().err
