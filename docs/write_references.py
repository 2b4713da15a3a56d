"""Write docs/api/ from the docstrings, and the types and defaults in docs/run-files.md.

    python docs/write_references.py

The meanings in run-files.md are written there, and are kept. A new key gets an empty one, which
tests/test_references.py refuses.
"""

import datetime
import importlib
import inspect
import json
import re
import textwrap
import types
import typing
from collections import abc
from pathlib import Path

import pydantic

DOCS = Path(__file__).parent
# Each package, and the pages that say how to use it.
PACKAGES = {
    "mizzle": ["models", "inference", "dynamics", "files", "parallel"],
    "mizzle.dist": ["models"],
    "mizzle.models": ["cloud-advection", "atmospheres", "energy-balance", "dynamics", "simulators"],
    "mizzle.emulators": ["emulators", "emulated-calibration"],
    "mizzle.assimilation": ["assimilation", "assimilation-methods"],
    "mizzle.operators": ["operators"],
    "mizzle.plots": ["reports"],
    "mizzle.cli.report": ["reports"],
}
COMMANDS = {
    "calibrate": "calibration",
    "simulate": "simulation",
    "emulate": "emulation",
    "assimilate": "assimilation",
}
# Tables that a run file's schema leaves open, and what checks their keys later.
CHECKED_LATER = {"error": "mizzle.cli.emulated:ErrorTable", "twin": "mizzle.assimilation:Twin"}
ARGUMENT = re.compile(r"^((?:[a-z]\w*|X)(?:, \w+)*): ", re.MULTILINE)
WORDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    Path: "text",
    datetime.datetime: "date",
    typing.Any: "any",
}


def in_words(kind):
    """A type as a run file has it. Empty for what only Python can give."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return in_words(parts[0])
    if origin is typing.Literal:
        return ", ".join(f"`{json.dumps(part)}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(filter(None, map(in_words, parts))))
    if origin in (list, tuple, abc.Sequence, dict, abc.Mapping):
        holder, held = (
            ("table", parts[-1]) if issubclass(origin, abc.Mapping) else ("list", parts[0])
        )
        inner = in_words(held)
        inner = f"({inner})" if " or " in inner else inner
        return inner and (holder if inner == "any" else f"{holder} of {inner}")
    return "table" if is_settings(kind) else WORDS.get(kind, "")


def is_settings(kind):
    return inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel)


def is_plain(value):
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | None)


def python(value):
    """The same in any version of Python, with no address in it."""
    if is_settings(type(value)):
        return f"{type(value).__name__}()"
    return repr(value).replace("'", '"') if is_plain(value) else "..."


def default_of(field, show):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, (), [], {}) else f"`{show(value)}`"


def table(header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines).replace("|  |", "| |").replace("|  |", "| |")


def run_file_tables():
    """For each table: the commands that take it, and its keys if they are fixed."""
    commands, schemas = {}, {}
    for command, module in COMMANDS.items():
        run_file = importlib.import_module(f"mizzle.cli.{module}").RunFile
        for name, field in run_file.model_fields.items():
            commands.setdefault(name, []).append(command)
            for kind in filter(is_settings, (field.annotation, *typing.get_args(field.annotation))):
                assert schemas.setdefault(name, kind) is kind, f"[{name}] has two schemas."
    for name, place in CHECKED_LATER.items():
        module, _, own = place.partition(":")
        schemas[name] = getattr(importlib.import_module(module), own)
    keys = {}
    for name, schema in schemas.items():
        # A table that extends another lists only what it adds.
        bases = [
            base for base in schemas.values() if base is not schema and issubclass(schema, base)
        ]
        keys[name] = {
            key: field
            for key, field in schema.model_fields.items()
            if in_words(field.annotation) and not any(key in base.model_fields for base in bases)
        }
    return commands, keys


def with_rows(page, heading, header, rows):
    """`page` with `rows` in the first table under `heading`, each keeping its place and meaning."""
    found = re.search(rf"^#+ {re.escape(heading)}\n(?:(?!#+ |\|).*\n)*((?:\|.*\n)*)", page, re.M)
    if not found:
        return with_rows(f"{page}\n### {heading}\n\n", heading, header, rows)
    old = [[cell.strip() for cell in line.split("|")[1:-1]] for line in found[1].splitlines()[2:]]
    meanings = {cells[0]: cells[-1] for cells in old if cells[0] in rows}
    new = [[key, *rows[key], meanings.get(key, "")] for key in {**meanings, **rows}]
    return f"{page[: found.start(1)]}{table(header, new)}\n{page[found.end(1) :]}"


def run_files_page():
    page, (commands, keys) = (DOCS / "run-files.md").read_text(encoding="utf-8"), run_file_tables()
    rows = {
        f"`[{name}]`": ["all" if len(own) == len(COMMANDS) else ", ".join(own)]
        for name, own in commands.items()
    }
    page = with_rows(page, "Tables", ["Table", "Commands", "Holds"], rows)
    for name, fields in keys.items():
        rows = {
            f"`{key}`": [in_words(field.annotation), default_of(field, json.dumps)]
            for key, field in fields.items()
        }
        page = with_rows(page, f"[{name}]", ["Key", "Type", "Default", "Meaning"], rows)
    return page


def public_names(package):
    module = importlib.import_module(package)
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.casefold)}
    return {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}


def signature(name, function):
    words, is_open = [], True
    for own in inspect.signature(function).parameters.values():
        if own.kind is own.KEYWORD_ONLY and is_open:
            words.append("*")
        is_open &= own.kind not in (own.KEYWORD_ONLY, own.VAR_POSITIONAL)
        stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
        default = "" if own.default is own.empty else f"={python(own.default)}"
        words += [f"{stars}{own.name}{default}"] * (own.name not in ("self", "cls"))
    return f"{name}({', '.join(words)})"


def own_text(thing):
    """Its docstring, but not one that it inherits or that a dataclass makes up."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    is_made_up = text and text.startswith(f"{getattr(thing, '__name__', '')}(")
    return "" if is_made_up or not text else as_markdown(inspect.cleandoc(text))


def as_markdown(text):
    """Lines such as "size: how many" become a list, and a star stays a star outside code."""
    paragraphs = []
    for paragraph in text.split("\n\n"):
        if not paragraph.startswith("    "):
            paragraph = re.sub(r"`[^`]*`|[*<]", lambda m: "\\" * (len(m[0]) == 1) + m[0], paragraph)
        if re.match(ARGUMENT, paragraph):
            paragraph = re.sub(ARGUMENT, r"- `\1`: ", paragraph).replace("\n    ", "\n  ")
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def comments(kinds):
    """The comment above each field of some classes."""
    found = {}
    for kind in reversed(kinds):
        source = inspect.getsource(kind)
        for text, name in re.findall(r"((?:^    # .*\n)+)    ([a-z]\w*):", source, re.M):
            found[name] = as_markdown(" ".join(line.strip()[2:] for line in text.splitlines()))
    return found


def describe_class(name, kind, public):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mizzle.")]
    parents = [base for base in ours[1:] if base in public]
    # What a base that is not public gives it can be read about nowhere else.
    own = [base for base in ours if not any(base in parent.__mro__ for parent in parents)]
    notes = comments(own)
    if is_settings(kind):
        inherited = [part for base in own[1:] for part in own_text(base).split("\n\n")]
        texts = [own_text(kind)]
        texts += [part for part in inherited if any(f"`{k}`" in part for k in kind.model_fields)]
        notes = comments(ours)
        rows = [
            [f"`{key}`", in_words(field.annotation) or "object", default_of(field, python)]
            + [notes.get(key, "")] * bool(notes)
            for key, field in kind.model_fields.items()
        ]
        header = ["Setting", "Type", "Default"] + ["Note"] * bool(notes)
        return [*texts, table(header, rows) if rows else ""]
    is_distribution = kind.__module__.startswith("mizzle.dist.")
    is_built = any("__init__" in vars(base) for base in ours) and not issubclass(kind, Exception)
    parts = [code(signature(name, kind.__init__)) if is_built else "", own_text(kind)]
    parts += [f"A kind of `{parent.__name__}`." for parent in parents[:1] if not is_distribution]
    members = {f"`{key}`": note for key, note in notes.items()}
    for key in dict.fromkeys(key for base in own for key in vars(base) if key[0] != "_"):
        member = inspect.getattr_static(kind, key)
        function = getattr(member, "__func__", member)
        is_new = not any(hasattr(parent, key) for parent in parents)
        if is_new and isinstance(member, property) and member.__doc__:
            members[f"`{key}`"] = own_text(member)
        elif is_new and inspect.isfunction(function) and function.__doc__:
            members[f"`{signature(key, function)}`"] = own_text(function)
    entries = (f"- {key}: {' '.join(text.split())}" for key, text in members.items())
    return [*parts, "\n".join(wrapped(entry, "  ") for entry in entries)]


def wrapped(text, indent):
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def code(call):
    return f"```text\n{wrapped(call, '    ')}\n```"


def api_page(package, public):
    titles = {
        page: (DOCS / f"{page}.md").read_text(encoding="utf-8").partition("\n")[0][2:]
        for page in PACKAGES[package]
    }
    guides = "; ".join(f"[{title}](../{page}.md)" for page, title in titles.items())
    names = public_names(package)
    parts = [
        f"# {package}\n\n<!-- Made by docs/write_references.py. Edit the docstrings. -->",
        own_text(importlib.import_module(package)),
        f"Guides: {guides}.",
        ", ".join(f"[{name}](#{name.lower()})" for name in names) * (len(names) > 1),
    ]
    for name, thing in names.items():
        parts.append(f"## {name}")
        if inspect.isclass(thing):
            parts += describe_class(name, thing, public)
        else:
            parts += [code(signature(name, thing)), own_text(thing)]
    return "\n\n".join(filter(None, parts)) + "\n"


def pages():
    """The text that each page should have."""
    public = [thing for package in PACKAGES for thing in public_names(package).values()]
    texts = {
        DOCS / "api" / f"{package.rpartition('.')[2]}.md": api_page(package, public)
        for package in PACKAGES
    }
    return {**texts, DOCS / "run-files.md": run_files_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
