import pytest

import mizzle as mz
from mizzle.settings import Settings


class Tables(Settings):
    priors: dict[str, dict[str, float]] = {}
    error: float | dict[str, float] = 1.0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"priors": {"speed": 3}}, "cannot take priors.speed = 3"),
        ({"priors": {"speed": {"loc": "far"}}}, "cannot take priors.speed.loc = 'far'"),
        ({"error": "some"}, "cannot take error = 'some'"),
        ({"eror": 1}, "Did you mean 'error'"),
    ],
)
def test_an_error_names_the_key_within_a_table(values, message):
    with pytest.raises(mz.SettingsError, match=message):
        Tables(**values)
