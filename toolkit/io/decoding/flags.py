"""Quality flags: which variables they judge, and which of their values mean "bad"."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.io.contents import Contents, new_variable
from mizzle.io.lazy import is_lazy
from mizzle.io.names import find_name
from mizzle.io.options import Options
from mizzle.io.report import Report

_AFFIX = r"(?:qc|qa|qf|flags?|quality|status)(?:_(?:flags?|level|agg))?"
_NAMES_ITS_VARIABLE = re.compile(rf"{_AFFIX}_(.+)|(.+?)_{_AFFIX}", re.IGNORECASE)
_QUALITY = re.compile(r"quality|status|(^|_)q[caf]($|_)|^flags?$", re.IGNORECASE)
_BAD = re.compile(
    r"(^|_)(bad|fail\w*|invalid|missing|erroneous|error|reject\w*|fault\w*|nonfunctional|poor|worst"
    r"|malfunction\w*|incorrect|wrong|corrupt\w*|unusable|spike|out(side)?(_of)?(_valid)?_range"
    r"|no_data|not_(good|valid|usable)|do_not_use)($|_)"
)
_DENIAL = re.compile(rf"(^|_)(no|not|without|pass(ed|es)?){_BAD.pattern.replace('(^|_)', '_', 1)}")
_DOUBTFUL = re.compile(r"suspect|suspicious|questionable|doubtful|dubious")


def find_flags(
    attributes: Mapping[str, Mapping[str, Any]], stated: Mapping[str, Any]
) -> dict[str, list[str] | None]:
    """Each flag variable, with the variables that it judges. None means all of its shape."""
    flags: dict[str, list[str] | None] = {}
    judged: dict[str, list[str]] = {}
    for name, attrs in attributes.items():
        for other in str(attrs.get("ancillary_variables", "")).split():
            judged.setdefault(other, []).append(name)
    for name, attrs in attributes.items():
        match = _NAMES_ITS_VARIABLE.fullmatch(name)
        subject = match and find_name(match[1] or match[2], attributes)
        about_quality = _QUALITY.search(name) or _QUALITY.search(str(attrs.get("standard_name")))
        subjects = [*judged.get(name, ()), *([subject] if subject else [])]
        if subjects and (subject or about_quality or "flag_meanings" in attrs):
            flags[name] = list(dict.fromkeys(subjects))
        elif name in stated or (about_quality and "flag_meanings" in attrs):
            flags[name] = subjects or None
    return flags


def apply_flags(
    contents: Contents, flags: dict[str, list[str] | None], options: Options, report: Report
) -> None:
    """Mask the values that are flagged as bad. Doubtful ones stay, and are told."""
    data = {name: variable for name, variable in contents.data.items() if not is_lazy(variable)}
    for name in flags if "flags" not in options.ignore else ():
        if name not in contents.variables:
            continue
        flag = contents.variables[name]
        subjects = [
            subject
            for subject in flags[name] or data
            if subject in data and subject not in flags and data[subject].dtype.kind in "fiu"
            if set(flag.dims) == set(data[subject].dims)
            or (flags[name] and set(flag.dims) < set(data[subject].dims))
        ]
        if not subjects:
            continue
        good = options.good_flags.get(name)
        bad = _bad_values(name, flag.data, {**contents.attrs, **flag.attrs}, good, report)
        for subject in subjects if bad.any() else ():
            variable = contents.variables[subject]
            where = new_variable(flag.dims, bad).set_dims(variable.sizes).data
            count = np.count_nonzero(where & (variable.data == variable.data))
            report.masked[subject][f"flagged as bad by {name!r}"] += int(count)
            values = np.where(where, np.nan, variable.data)
            contents.variables[subject] = new_variable(variable.dims, values, variable.attrs)


def _bad_values(
    name: str,
    flags: NDArray[Any],
    attrs: Mapping[str, Any],
    good: Sequence[Any] | None,
    report: Report,
) -> NDArray[np.bool_]:
    if flags.dtype.kind in "fiu":
        known = np.asarray(flags == flags)
        codes = np.where(known, flags, 0).astype(np.int64)
    else:
        codes = flags.astype(str)
        known = np.asarray((codes != "") & (codes != "nan"))
    if good is not None:
        return np.asarray(known & ~np.isin(codes.astype(str), [str(code) for code in good]))
    bad, meanings = np.zeros(flags.shape, bool), _meanings(codes, attrs)
    for meaning, applies in meanings:
        words = re.sub(r"\W+", "_", meaning.lower())
        if _BAD.search(words) and not _DENIAL.search(words):
            bad |= applies
        elif _DOUBTFUL.search(words) and (applies & known).any():
            report.note(
                f"Values that {name!r} flags as {meaning!r} are kept. To leave them out, list the "
                f"flags to keep, as in good_flags = {{{name} = [1]}}."
            )
    if not meanings and len(np.unique(codes[known])) > 1:
        report.note(
            f"{name!r} does not say what its flags mean, so they are not applied. List the flags "
            f"to keep, as in good_flags = {{{name} = [0]}}."
        )
    return np.asarray(bad & known)


def _meanings(codes: NDArray[Any], attrs: Mapping[str, Any]) -> list[tuple[str, NDArray[np.bool_]]]:
    """What each flag means and where it is raised, by CF's attributes or else ARM's."""
    words = attrs.get("flag_assessments", attrs.get("flag_meanings", ()))
    words = words.replace(",", " ").split() if isinstance(words, str) else list(words)
    masks, values = (_listed(attrs.get(key, ())) for key in ("flag_masks", "flag_values"))
    if codes.dtype.kind == "U":
        return [(word, codes == value) for word, value in zip(words, values, strict=False)]
    if words and (masks or values) and all(x.lstrip("-").isdigit() for x in (*masks, *values)):
        selected = [codes & int(mask) for mask in masks] or [codes] * len(words)
        return [
            (word, bits == int(values[index]) if index < len(values) else bits != 0)
            for index, (word, bits) in enumerate(zip(words, selected, strict=False))
        ]
    own: list[tuple[str, NDArray[np.bool_]]] = []
    shared = own.copy()
    for key in [key for key in attrs if key.endswith("_assessment")]:
        if match := re.fullmatch(r"(qc_)?(bit|flag)_(\d+)_assessment", key):
            number = int(match[3])
            raised = (codes >> (number - 1)) & 1 == 1 if match[2] == "bit" else codes == number
            (shared if match[1] else own).append((str(attrs[key]), raised))
    return own or shared


def _listed(attribute: Any) -> list[str]:
    if isinstance(attribute, str):
        return re.findall(r"-?\d+|[A-Za-z]+", re.sub(r"(?<=\d)[bsL]", "", attribute))
    return [str(int(x)) if not isinstance(x, str) else x for x in np.ravel(attribute).tolist()]
