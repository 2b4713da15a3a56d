"""Fail if a source folder imports from one that is not below it."""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MIDDLE = {"models", "emulators", "assimilation"}
OUTER = MIDDLE | {"cli", "configs"}
# Every folder may import the toolkit.
MAY_IMPORT = {"toolkit": set(), "cli": OUTER, "configs": set()} | {name: {name} for name in MIDDLE}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)


def violations():
    for folder, allowed in MAY_IMPORT.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            for line, module in imported_modules(path):
                package, layer, *_ = [*module.split("."), ""]
                if package == "mizzle" and layer in OUTER - allowed:
                    yield f"{path.relative_to(ROOT)}:{line}: {folder} may not import {module}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or print("The import layers hold."))
