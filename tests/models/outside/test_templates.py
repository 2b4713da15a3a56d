import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mizzle.errors import SettingsError
from mizzle.models.outside.templates import read_templates

NAMELIST = """A title with kappa = 1 / and an & in it
&PHYSICS ! kappa = 2
  title = 'kappa = 3 / it''s ! not a comment', Kappa=4.d0, steps = 10
  layers = 2*0.5,
           1.0   ! three of them
  coef( 2 ) = 1e-3, cloud%rate = .5, moist = .FALSE., dt = 1
/
 $numerics dt = 60. $end
"""


def fill(folder, text, **values):
    (folder / "input").write_bytes(text if isinstance(text, bytes) else text.encode())
    (template,) = read_templates([folder / "input"], values)
    return template.filled({name: np.asarray(value) for name, value in values.items()})


@pytest.mark.parametrize(
    ("name", "value", "old", "new"),
    [
        ("kappa", 1e-30, "Kappa=4.d0", "Kappa=1e-30"),
        ("steps", 12.0, "steps = 10", "steps = 12"),
        ("layers", [0.25, 2, 3], "2*0.5,\n           1.0", "0.25, 2, 3"),
        ("coef(2)", -0.5, "= 1e-3", "= -0.5"),
        ("cloud%rate", 0.75, "= .5", "= 0.75"),
        ("moist", 1.0, ".FALSE.", ".true."),
        ("numerics.dt", 30.5, "60.", "30.5"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_value_changes_in_a_namelist(tmp_path, name, value, old, new, newline):
    filled = fill(tmp_path, NAMELIST.replace("\n", newline), **{name: value})
    assert filled.decode() == NAMELIST.replace(old, new).replace("\n", newline)


def test_placeholders_take_formats_and_leave_other_bytes_alone(tmp_path):
    text = "\xb0C {x} $HOME {{ a }} {{a:8.2f}} {{n:03d}} {{m}}".encode("latin-1")
    filled = fill(tmp_path, text, a=0.125, n=7.0, m=[[1, 2], [3, 4]])
    assert filled == "\xb0C {x} $HOME 0.125     0.12 007 1, 3, 2, 4".encode("latin-1")


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_value_reads_back_exactly(tmp_path_factory, value):
    filled = fill(tmp_path_factory.getbasetemp(), "&g a = 1 /", a=value)
    assert float(filled.split()[3]) == value


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        (NAMELIST, {"kapa": 1}, "Did you mean 'kappa'"),
        (NAMELIST, {"dt": 1}, "physics.dt, numerics.dt"),
        (NAMELIST, {"layers": 1}, "has 1 values, but the namelist gives it 3"),
        (NAMELIST, {"kappa": 1, "physics.KAPPA": 2}, "the same variable"),
        ("&box a = 1 /\n&box a = 2 /", {"a": 1}, "several &box groups"),
        ("{{a}} {{b}}", {"a": 1}, "place for 'b', which was given no value"),
        ("{{a:d}}", {"a": 1.5}, "Cannot write 1.5"),
        ("{{a:5.2f}}{{a}}", {"a": 1000.0}, "wider than"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(tmp_path, text, values, message):
    with pytest.raises(SettingsError, match=message):
        fill(tmp_path, text, **values)
