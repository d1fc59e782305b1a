import runpy
from pathlib import Path

import pytest

FUZZING = runpy.run_path(str(Path(__file__).with_name("fuzzing.py")))


@pytest.mark.parametrize("target", FUZZING["TARGETS"])
def test_generated_input_is_refused_or_read_soundly(target, tmp_path):
    for number in range(100):
        FUZZING["run_case"](target, 0, number, tmp_path)
