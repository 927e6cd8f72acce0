"""Print pip constraints that pin each dependency to its lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if not (match := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
        raise SystemExit(f"The dependency {requirement} in pyproject.toml needs a lower bound.")
    print(f"{match[1]}=={match[2]}")
