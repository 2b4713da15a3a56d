import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan

import mizzle as mz
from mizzle.io.tables import read_table

CLEAN = "year,tas,rndt\n1990,1.25,1234.5\n1991,-0.5,2.125\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffyear;tas;rndt\r\n1990;1,25;1234,5\r\n1991;-0,5;2,125\r\n",
        "sep=;\nyear;tas;rndt;\n1990;1,25;1.234,5;\n1991;-0,5;2,125;\n;;;\n;;;",
        'year,tas,rndt\r1990,"1,25","1 234,5"\r1991,"-0,5","2,125"',
        'YEAR, Tas , "rndt"\n1990, 1.25, "1,234.5"\n\n1991, \N{MINUS SIGN}0.5, 2.125\n',
        "Heat, flux,\n,,\nyear,tas,rndt\n1990,1.25,1234.5\n,,\n1991,-.5,2125E-3\nTotal,1,1",
        "Station,Oslo\nHeight,94\n\nyear,tas,rndt\n1990,1.25,1234.5\n1991,(0.5),2.125\nBy us",
        "# By a script\n# year  tas  rndt\n 1990  1.25  1234.5\n# a remark\n 1991 -0.50 2.125D0\n",
        ",Values,\nyear,tas,rndt\n,K,W m-2\n1990,1.25,1234.5\nyear,tas,rndt\n1991,-0.5,2.125\n",
        "year\ttas (K)\trndt [W/m2]\n1990\t1.25\t1234.5\n1991\t-0.5\t2.125\n",
        "year,tas \uff08K\uff09,rndt\n1990,1.25,1234.5\n1991,-0.5,2.125\n",
        ",year,tas,rndt\n0,1990,1.25,1234.5\n1,1991,-0.5,2.125\n",
        '"year" "tas" "rndt"\n"1" 1990 1.25 1234.5\n"2" 1991 -0.5 2.125\n',
        'year,tas,rndt,note\n1990,1.25,1234.5,"two\nlines; a, b"\n1991,-0.5,2.125,5" of rain\n',
    ],
)
def test_a_table_as_it_is_saved_equals_the_clean_one(text_file, text):
    expected = pd.read_csv(text_file(CLEAN))
    pd.testing.assert_frame_equal(read_table(text_file(text), list(expected)), expected)


@given(
    st.lists(
        st.lists(st.floats(-90, 90) | st.just(nan), min_size=3, max_size=3), min_size=1, max_size=30
    ),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ".")]),
)
def test_numbers_come_back_exactly(tmp_path_factory, rows, marks):
    table = pd.DataFrame([[0.5, 1e-300, 1e10], *rows], columns=["a", "b", "c"])
    path = tmp_path_factory.mktemp("tables") / "table.csv"
    table.to_csv(path, sep=marks[0], decimal=marks[1], index=False)
    np.testing.assert_array_equal(read_table(path, rows=len(table)), table)


@pytest.mark.parametrize(
    "dates",
    [
        "2024-01-31|2024-02-01",
        "31/01/2024|01/02/2024",
        "1/31/2024|2/1/2024",
        "31.01.2024|1.2.2024",
        "2024/01/31|2024/2/1",
        "31 Jan 2024|1-Feb-2024",
        '"January 31, 2024"|"Feb 1, 2024"',
        "1/31/2024 12:00 AM|2/1/2024 12:00 AM",
        "2024-01-31T01:00+01:00|2024-02-01 00:00 UTC",
        "20240131|20240201",
    ],
)
def test_dates_in_other_spellings(text_file, dates):
    path = text_file("Date,v\n{},1.5\n{},2.5\n".format(*dates.split("|")))
    assert (
        mz.open_observations(path)["time"] == pd.to_datetime(["2024-01-31", "2024-02-01"])
    ).all()


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        (
            "v,w\n01/02/2024,1\n03/02/2024,2",
            "line 2.*day or the month",
            {"date_format": "%d/%m/%Y"},
            pd.Timestamp("2024-02-01"),
        ),
        (
            "v,w\n31/01/24,1",
            "year is not written in full",
            {"date_format": "%d/%m/%y"},
            pd.Timestamp("2024-01-31"),
        ),
        ('v,w\n"1,234",1\n"2,345",2', "'1,234'.*decimal", {"decimal": "."}, 1234),
        ("v;w\n1.234;1,5\n2.345;2,5", "'1.234'.*decimal", {"decimal": ","}, 1234),
        (
            "v,w\n1.5,1\n2.5,1\ntrace,2",
            r"'v' on line 4 .*missing = \['trace'\]",
            {"missing": "trace"},
            1.5,
        ),
    ],
)
def test_what_is_ambiguous_is_named_with_its_remedy(text_file, text, message, options, expected):
    with pytest.raises(mz.DataError, match=message):
        read_table(text_file(text))
    assert read_table(text_file(text), **options)["v"][0] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n1,2.5,3\n4,5.5,6\n7,8.", "middle of its last row"),
        ("a,b\nlost,2.5\n1.5,3\n2.5,4\n", "'a' on line 2 .* holds 'lost'"),
        ("a\n<0.1\n1.5\n2.5\n", "'a' on line 2 .* holds '<0.1'"),
        ("site,rain\nA,T\nB,2\nC,3\n", "'rain' on line 2 .* holds 'T'"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n", "Line 3 .* too few values"),
        ("a,b\n", "Cannot find a table"),
        ("1.5,2.5\n3.5,4.5\n", "needs a line of column names"),
        ("a,b,a\n1,2,3\n", "2 columns called 'a'"),
        ("a,b\n1,2\n3,4\n5,6,5\n7,8\n", "Line 4 .* has '5.*' in column 3"),
        ("year,tas\n1990,1,5\n1991,2,5\n", "2 names above 3 columns"),
        ("date,v\n2001-02-28,1\n2001-02-30,2\n", "line 3 .*'2001-02-30'.*calendar"),
    ],
)
def test_what_is_not_a_table_is_named(text_file, text, message):
    with pytest.raises(mz.DataError, match=message):
        read_table(text_file(text))


def test_another_encoding_is_stated(text_file):
    path = text_file("year;t (°C)\n1;2,5\n", encoding="cp1252")
    with pytest.raises(mz.DataError, match="encoding = 'cp1252'"):
        mz.open_observations(path)
    assert mz.open_observations(path, encoding="cp1252")["t"].units == "°C"


def test_a_lone_column_and_numbered_columns(text_file):
    assert read_table(text_file("air temp\n1,5\n2,5\n"))["air temp"].tolist() == [1.5, 2.5]
    assert list(read_table(text_file("site,1990,1991,1992\n007,1.5,2,3\n")).iloc[0]) == [
        "007",
        1.5,
        2,
        3,
    ]
    assert read_table(text_file("v\n1.0-100\n2.5+103\n"))["v"].tolist() == [1e-100, 2.5e103]
    assert list(read_table(text_file("0,1\n1.5,2\n"))) == ["0", "1"]


def test_failed_runs_keep_their_rows_when_the_length_is_known(text_file):
    path = text_file("a,b\n,\n1,2\n,\n3,-999\n,\n,\n")
    np.testing.assert_array_equal(read_table(path), [[1, 2], [3, nan]])
    np.testing.assert_array_equal(read_table(path, rows=5)["a"], [nan, 1, nan, 3, nan])


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("year,v,note\n2,1,a\n1,2,b", {"year": 2}),
        ("run,model,year,v\n1,a,1,1\n1,a,2,1\n2,b,1,1", {"year": 2, "model": 2}),
        ("Year,Month,v\n2000,12,1\n2001,1,2", {"time": 2}),
        ("year,doy,hour,v\n2000,60,1,1\n2000,60,2,2", {"time": 2}),
        ("year,mm,v\n2000,812,1\n2001,640,2", {"year": 2}),
        ("t,v\n0,5\n0.1,4", {"t": 2}),
        ("date,time,v\n2000-01-01,11:00 PM,1\n2000-01-01,24:00,2", {"time": 2}),
        ("time,Site,lat,lon,v\n0,a,1,2,1\n0,b,3,4,1\n1,a,1,2,1", {"time": 2, "site": 2}),
        ("time,lat,lon,v\n0,1,2,1\n0,3,4,1\n1,1,2,1", {"time": 2, "station": 2}),
        ("lon,lat,v\n1,1,1\n1,2,1\n2,1,1\n2,2,1", {"lat": 2, "lon": 2}),
        ("time,lat,lon,v\n0,1,2,1\n1,3,4,1\n2,5,6,1", {"time": 3}),
        ("time,depth,v\n0,1,1\n0,2,1\n1,1,1", {"time": 2, "depth": 2}),
        ("time,x,y,v\n0,1,2,3\n1,2,3,4", {"time": 2}),
        ("x,v\n1,2\n1,3", {"obs": 2}),
        (
            "Year,Jan,Feb,Mar,Apr,May,Jun,Jul,Aug,Sep,Oct,Nov,Dec,J-D\n2000" + ",1" * 13,
            {"time": 12},
        ),
    ],
)
@pytest.mark.parametrize("variables", [None, "v"])
def test_a_tables_labels_become_its_dimensions(text_file, text, sizes, variables):
    dataset = mz.open_observations(text_file(text), variables)
    values = dataset["v" if "v" in dataset else "value"]
    assert list(values.sizes.items()) == list(sizes.items())
    assert values.count() == max(text.count("\n"), 12 * ("Jan" in text))


def test_tables_join_select_and_take_the_users_spelling(text_file, tmp_path):
    text_file("Model,Year,TAS (degC)\na,2,20\nb,1,1\nb,2,2", "a.csv")
    text_file("year;model;tas [K]\n3;b;276,15\n3;a;303,15", "b.csv")
    tas = mz.open_observations(tmp_path / "*.csv", "tas", select={"model": "b"})["tas"]
    np.testing.assert_allclose(tas, [1, 2, 3])
    assert tas.units == "degC" and tas.year.values.tolist() == [1, 2, 3]


def test_dates_of_a_spreadsheet_and_of_another_calendar(text_file):
    with pytest.raises(mz.DataError, match="days since 1899-12-30"):
        mz.open_observations(path := text_file("date,v\n32888,1\n"))
    with pytest.raises(mz.DataError, match="days since 1899-12-30"):
        mz.open_observations(text_file("time,v\n32888.5,1\n", "other.csv"))
    dataset = mz.open_observations(path, units={"date": "days since 1899-12-30"})
    assert dataset["time"] == np.datetime64("1990-01-15")
    dataset = mz.open_observations(text_file("date,v\n2001-02-30,1\n"), calendar="360_day")
    assert (dataset["time"].dt.calendar, dataset["time"].dt.day) == ("360_day", 30)


def test_a_buoy_with_two_lines_of_header(text_file):
    text = "#YY MM DD hh mm WDIR WSPD\n#yr mo dy hr mn degT m/s\n"
    text += "2020 1 2 3 50 -999 5\n2020 1 2 4 50 20 6"
    dataset = mz.open_observations(text_file(text, "buoy.txt"))
    assert (
        dataset["time"][0] == np.datetime64("2020-01-02T03:50") and dataset["WSPD"].units == "m/s"
    )
    np.testing.assert_array_equal(dataset["WDIR"], [nan, 20])


def test_hemispheres_and_percentages(text_file):
    cover = mz.open_observations(text_file("lat,lon,cover\n33.9S,18.4°E,45%\n51.5N,0.1W,50 %"))[
        "cover"
    ]
    assert (cover.lat.values.tolist(), cover.lon.values.tolist()) == ([-33.9, 51.5], [18.4, -0.1])
    assert cover.values.tolist() == [45, 50] and cover.units == "%"


def test_only_exact_repeats_are_dropped(text_file, caplog):
    assert mz.open_observations(text_file("year,v\n1,5\n1,5\n2,6")).sizes == {"year": 2}
    assert mz.open_observations(text_file("year,v\n1,5\n1,7\n2,6")).sizes == {"obs": 3}
    assert (
        "repeat another exactly" in caplog.text and "more than one row for year = 1" in caplog.text
    )


def test_a_station_is_one_however_it_is_typed_and_wherever_its_position_is_given(text_file):
    text = "year,station,lat,v\n1,Oslo,60,1\n2,Oslo,,2\n3,OSLO.,60,3\n1,a,5,4\n1,A,6,5"
    assert mz.open_observations(text_file(text)).sizes["station"] == 4
    v = mz.open_observations(text_file(text.removesuffix("\n1,A,6,5")))["v"]
    assert v.sel(station="Oslo").values.tolist() == [1, 2, 3] and v.lat.values.tolist() == [60, 5]


@pytest.mark.parametrize(
    "start",
    ["year,doy,hour,v\n2021,2,{},1\n2021,2,{},2", "date,time,v\n2021-01-02,{},1\n2021-01-02,{},2"],
)
def test_a_loggers_hours_and_minutes(text_file, start):
    times = mz.open_observations(text_file(start.format("0030", 2400)))["time"]
    assert (times == pd.to_datetime(["2021-01-02 00:30", "2021-01-03 00:00"])).all()
    with pytest.raises(mz.DataError, match="no time of day where it holds 99"):
        mz.open_observations(text_file(start.format(3, 99)))
    with pytest.raises(mz.DataError, match="2021 has no day 366"):
        mz.open_observations(text_file("year,doy,v\n2021,366,1"))


def test_names_that_look_like_something_else(text_file):
    table = read_table(text_file("site,t (min),t (max)\n#1,1,2\n# a remark, 1, 2\nA3,3,4\n"))
    assert list(table) == ["site", "t (min)", "t (max)"] and not table.attrs["units"]
    assert table["site"].tolist() == ["#1", "A3"]
    assert list(read_table(text_file("model,2000,2001\na,1.5,2.5\n"))) == ["model", "2000", "2001"]


@pytest.mark.parametrize("separator", [",", ";"])
def test_what_is_unusual_far_down_a_long_table_is_seen(text_file, separator):
    header, rows = "site,date,v", [f"s{n % 3},2001-01-{1 + n % 28:02},{n}" for n in range(3000)]
    rows[2000:2000] = ["", "# a remark", ",,", header, '"two\nlines", 2001-02-01 ,"0|5",', "x,NA,"]
    text = "\n".join([header, *rows, ""]).replace(",", separator).replace("|", ",")
    table = read_table(text_file(text))
    assert len(table) == 3002 and table["v"].sum() == sum(range(3000)) + 0.5
    assert table.iloc[2000].tolist() == ["two lines", pd.Timestamp("2001-02-01"), 0.5]
    assert table.iloc[2001].isna().tolist() == [False, True, True]
    with pytest.raises(mz.DataError, match=r"'v' on line 3008 .* holds 'lost'"):
        read_table(text_file(text.replace(f"{separator}2999", f"{separator}lost")))


def test_files_whose_years_are_abbreviated_join(text_file, tmp_path):
    text_file("Yr,v\n999,1\n", "a.csv"), text_file("Yr,v\n1850,2\n", "b.csv")
    assert mz.open_observations(tmp_path / "*.csv")["yr"].values.tolist() == [999, 1850]


def test_a_table_that_is_read_in_pieces_is_the_same(text_file, monkeypatch):
    rows = [f'"s{n}",2001-01-01 {n % 24:02}:00,{n},{n / 4}' for n in range(600)]
    rows[-1] = '"last",2001-01-02,NA,"1,234"'
    path = text_file("\n".join(["note,date,count,v", *rows, ""]))
    with pytest.raises(mz.DataError, match=r"line 601 .*'1,234'|'1,234'.*decimal"):
        read_table(text_file(path.read_text().replace(".", ""), "whole.csv"))
    whole = read_table(path)
    monkeypatch.setattr("mizzle.io.tables.body._CELLS_AT_ONCE", 400)
    pd.testing.assert_frame_equal(read_table(path), whole)
    pd.testing.assert_frame_equal(
        read_table(text_file(path.read_text().rpartition('"last')[0])),
        whole[:-1],
        check_dtype=False,
    )
    assert whole["v"][599] == 1234
    for line in (3, 102, 103):
        with pytest.raises(mz.DataError, match=rf"Line {line} .* in column 5"):
            stray = [row + ",7" * (n == line - 2) for n, row in enumerate(rows)]
            read_table(text_file("\n".join(["note,date,count,v", *stray, ""])))
