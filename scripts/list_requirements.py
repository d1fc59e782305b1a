"""Prints what jsparse and one extra of it require: `python scripts/list_requirements.py test`.

pip would compile the kernels to find that out. With this list, `make` installs meanwhile.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"
PROJECT = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]


def requirements_of(extra: str) -> Iterator[str]:
    for requirement in PROJECT["optional-dependencies"][extra]:
        if own := re.fullmatch(r"jsparse\[(.*)\]", requirement):
            for included in own[1].split(","):
                yield from requirements_of(included.strip())
        else:
            yield requirement


if __name__ == "__main__":
    print(*PROJECT["dependencies"], *requirements_of(sys.argv[1]), sep="\n")
