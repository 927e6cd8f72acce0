"""Jars and programs that the integration tests download once, into `.cache/integration`."""

import subprocess

from tests.command import ROOT

CACHE_DIRECTORY = ROOT / ".cache/integration"


def fetch_jars(*coordinates):
    """The path of each Maven artifact `GROUP:NAME:VERSION`, without its dependencies."""
    paths = []
    for coordinate in coordinates:
        _, name, version = coordinate.split(":")
        paths.append(CACHE_DIRECTORY / f"{name}-{version}.jar")
        if not paths[-1].exists():
            options = [f"-Dartifact={coordinate}", f"-DoutputDirectory={CACHE_DIRECTORY}"]
            subprocess.run(["mvn", "-q", "-B", "dependency:copy", *options], check=True)
    return paths


def fetch_program(package, program):
    """The path of `program` in the conda-forge package `package`."""
    prefix = CACHE_DIRECTORY / package
    if not (prefix / "bin" / program).exists():
        command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package]
        subprocess.run(command, check=True)
    return prefix / "bin" / program
