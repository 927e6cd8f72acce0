import re
import subprocess
import sys

import pytest

from tests.command import ROOT


def test_settings_reference_matches_the_generated_text():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/settings_reference.py"])
    assert generated.decode() == (ROOT / "docs/settings.md").read_text("utf-8")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
