"""The references hold every public name and every key of a run file, as they are today."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
script = SimpleNamespace(**runpy.run_path(ROOT / "docs" / "write_references.py"))


def test_they_are_current():
    stale = [path.name for path, text in script.pages().items() if path.read_text("utf-8") != text]
    assert not stale, "Run python docs/write_references.py"


def test_every_package_with_public_names_has_a_page():
    folders = ["toolkit", "models", "emulators", "assimilation", "cli"]
    stubs = [stub for folder in folders for stub in (ROOT / folder).rglob("__init__.pyi")]
    names = {".".join(stub.parent.relative_to(ROOT).parts) for stub in stubs}
    assert {f"mizzle.{name}".replace(".toolkit", "") for name in names} <= set(script.PACKAGES)


@pytest.mark.parametrize("package", script.PACKAGES)
def test_every_public_name_is_described(package):
    names = script.public_names(package)
    assert names
    assert not [name for name, thing in names.items() if not script.own_text(thing)]


def test_every_key_has_a_meaning_and_no_table_is_left_over():
    page = script.run_files_page()
    assert not re.findall(r"^\| (`\S+`) .*\| \|$", page, re.MULTILINE)
    assert set(re.findall(r"^### \[(\w+)\]", page, re.MULTILINE)) <= set(
        script.run_file_tables()[0]
    )


def test_a_new_key_is_added_and_a_lost_one_dropped():
    old = (
        "### [t]\n\nText.\n\n| K | D | M |\n|---|---|---|\n| `a` | 1 | Gone |\n| `b` | 2 | Kept |\n"
    )
    new = script.with_rows(old, "[t]", ["K", "D", "M"], {"`c`": ["4"], "`b`": ["3"]})
    assert new.endswith(
        "Text.\n\n| K | D | M |\n|---|---|---|\n| `b` | 3 | Kept |\n| `c` | 4 | |\n"
    )
