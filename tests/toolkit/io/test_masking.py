import numpy as np
import pytest
from numpy import nan

import mizzle as mz

PACKED = {"scale_factor": 0.01}
ARM = {"bit_1_assessment": "Bad", "bit_2_assessment": "Indeterminate", "bit_3_assessment": "Bad"}


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        ([1.0, -5, -6], {"_FillValue": -5.0, "missing_value": -6.0}, [1, nan, nan]),
        ([1.0, -5, -6], {"missing_value": [-5.0, -6.0]}, [1, nan, nan]),
        (np.float32([1, -7.7]), {"missing_value": "-7.7"}, [1, nan]),
        (np.float32([1, 1.1e19]), {"missing_value": 1.1e19}, [1, nan]),
        (np.float32([1, 9.96921e36]), {}, [1, nan]),
        (np.int8([1, -127]), {}, [1, -127]),
        (np.int8([1, -56, -1]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 200, nan]),
        (np.float32([0.1, 0.3, 7]), {"valid_range": [0.1, 0.3]}, [0.1, 0.3, nan]),
        ([-1.0, 2], {"valid_min": "0"}, [nan, 2]),
        (np.int32([29300, 100]), {**PACKED, "valid_min": 160.0, "valid_max": 340.0}, [293, nan]),
        (
            np.int16([29300, 29400, 100]),
            {**PACKED, "valid_range": np.int16([160, 340])},
            [293, 294, nan],
        ),
        (np.int16([500, 600, 32000]), {**PACKED, "valid_range": [0.0, 10000.0]}, [5, 6, nan]),
        ([12.0, -9999, 15, 9999], {}, [12, nan, 15, nan]),
        (np.float32([288, -999.9, 1e20]), {}, [288, nan, nan]),
        ([-9999.0, -9999], {}, [nan, nan]),
        ([-9999.0, -9000, -20], {}, [-9999, -9000, -20]),
        ([999.9, 990, 975], {}, [999.9, 990, 975]),
        (np.int16([999, 3, 0]), PACKED, [9.99, 0.03, 0]),
        ([1e18, 1e19, 1e20], {}, [1e18, 1e19, 1e20]),
        ([*range(30), -999, -555], {}, [*range(30), nan, -555]),
        ([12.0, -999, -888], {}, [12, nan, nan]),
        ([5, 12, 999], {}, [5, 12, 999]),
        ([1, np.inf], {}, [1, nan]),
    ],
)
def test_what_is_not_data_is_masked_and_nothing_else(raw_file, stored, attrs, expected):
    values = mz.open_observations(raw_file(v=("n", stored, attrs)))["v"]
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    assert not values.attrs and not values.encoding


def test_each_reason_is_counted(raw_file, caplog):
    mz.open_observations(
        raw_file(
            v=(
                "n",
                [1.0, 2, -1, -1, 80, 9.969209968386869e36],
                {"valid_max": 9.0, "missing_value": -1.0},
            )
        )
    )
    assert "4 values of 'v': 2 marked as missing, 1 never written, 1 outside" in caplog.text


def test_the_user_states_codes_and_ranges_or_turns_checks_off(raw_file):
    path = raw_file(
        v=("n", [0.0, 5, 600, -9999], {"valid_range": [0.0, 500]}), w=("n", [0.0, 1, 2, 3])
    )
    for options, v, w in (
        ({"missing": 0}, [nan, 5, nan, nan], [nan, 1, 2, 3]),
        ({"missing": {"W": [1, 2]}}, [0, 5, nan, nan], [0, nan, nan, 3]),
        ({"valid_range": {"v": [1, 1000]}}, [nan, 5, 600, nan], [0, 1, 2, 3]),
        ({"ignore": "valid_range"}, [0, 5, 600, nan], [0, 1, 2, 3]),
        ({"ignore": ["valid_range", "sentinels"]}, [0, 5, 600, -9999], [0, 1, 2, 3]),
    ):
        np.testing.assert_array_equal(mz.open_observations(path, **options).to_array(), [v, w])


@pytest.mark.parametrize(
    ("name", "flags", "attrs", "kept"),
    [
        ("qc_v", [0, 2, 4, 3], ARM, [1, 1, 0, 0]),
        (
            "state",
            [0, 1, 2, 0],
            {
                "flag_values": [0, 1, 2],
                "flag_meanings": "quality_good sensor_nonfunctional outside_valid_range",
            },
            [1, 0, 0, 1],
        ),
        (
            "state",
            [0, 1, 2, 3],
            {"flag_masks": [1, 2], "flag_meanings": "low_battery disk_fault"},
            [1, 1, 0, 0],
        ),
        (
            "state",
            [0, 4, 9, 12],
            {"flag_masks": [12, 12], "flag_values": [4, 8], "flag_meanings": "no_error failed"},
            [1, 1, 0, 1],
        ),
        (
            "v_qc",
            [1, 2, 3, 4],
            {"flag_values": [1, 2, 3, 4], "flag_meanings": "PASS NOT_EVALUATED SUSPECT FAIL"},
            [1, 1, 1, 0],
        ),
        (
            "quality_level",
            [0, 1, 5, 5],
            {"flag_values": "0b, 1b, 5b", "flag_meanings": "no_data bad_data best_quality"},
            [0, 0, 1, 1],
        ),
        ("state", [0, 1, 0, 1], {"flag_values": [0, 1], "flag_meanings": "land sea"}, [1, 1, 1, 1]),
    ],
)
def test_values_flagged_as_bad_are_masked(raw_file, name, flags, attrs, kept):
    link = {"ancillary_variables": name} if name == "state" else {}
    path = raw_file(v=("n", [1.0, 2, 3, 4], link), **{name: ("n", np.int8(flags), attrs)})
    dataset = mz.open_observations(path, "v")
    assert list(dataset) == ["v"] and dataset["v"].notnull().values.tolist() == kept
    assert mz.open_observations(path, ignore="flags")["v"].notnull().all()


def test_flags_explained_once_for_the_whole_file(raw_file):
    attrs = {f"qc_{key}": value for key, value in ARM.items()}
    path = raw_file(attrs=attrs, v=("n", [1.0, 2]), qc_v=("n", [2, 4]), w=("n", [1.0, 2]))
    np.testing.assert_array_equal(
        mz.open_observations(path)[["v", "w"]].to_array(), [[1, nan], [1, 2]]
    )


def test_flags_with_no_meanings_wait_for_the_user(raw_file, caplog):
    path = raw_file(v=("n", [1.0, 2]), v_flag=("n", [0, 7]))
    assert mz.open_observations(path)["v"].notnull().all() and "good_flags" in caplog.text
    np.testing.assert_array_equal(
        mz.open_observations(path, good_flags={"v_flag": 0})["v"], [1, nan]
    )


def test_kelvin_that_is_labelled_celsius_is_relabelled_unless_the_user_insists(raw_file, caplog):
    path = raw_file(t=("n", [220.0, 300], {"units": "C"}))
    assert mz.open_observations(path)["t"].units == "K" and "taken to be in K" in caplog.text
    assert mz.open_observations(path, units={"t": "degC"})["t"].units == "degC"
