from pathlib import Path

import pandas as pd
import pytest

from benchmarks.early_stopping import replayed, savings
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import Certificates, certify, plot_certificates, summarize
from tests.smoothing.models import HalfPlane, at_margins, rows

LOG = (
    "idx\tlabel\tpredict\tradius\tcorrect\ttime\n0\t3\t3\t0.5\t1\t15.4\n20\t7\t-1\t0.0\t0\t15.6\n40\t4\t2\t0.9\t0\t1\n"
)
LOG += "60\t1\t1\t1.25\t1\t0:01:02.5\n"

FORMAT_1 = """\
# lightning-dfdl certificates format=1 sigma=0.25 n=1000 n0=100 failure_prob=0.001 radii=0.0/0.25 seed=0 examples=2 \
block=100 device=cpu precision=32-true data=c74bf153f5fe9e49663c71fc weights=a11f142bd9786deefa5f1cdc probe=-0.35/0.12
idx\tlabel\tpredict\tradius\tcorrect\ttime\tsamples\tstatus
1\t1\t1\t0.341528\t1\t0.001\t100\tcertified
0\t0\t-1\t0.0\t0\t0.0098\t0\tskipped
"""


def read(text, encoding="utf-8"):
    Path("log.tsv").write_bytes(text.encode(encoding))
    return Certificates.read("log.tsv")


@pytest.mark.realdata
@pytest.mark.parametrize(("sigma", "cells"), [("0.25", [0.6, 0.428, 0.266, 0]), ("0.50", [0.546, 0.414, 0.32, 0.234])])
def test_cohens_published_cells(real_data, sigma, cells):
    log = Certificates.read(real_data / "smoothing_logs" / f"cifar10_resnet110_sigma_{sigma}.tsv")
    assert [log.certified_accuracy(radius) for radius in (0.25, 0.5, 0.75, 1.0)] == pytest.approx(cells)


def test_a_notebook_shows_the_rows_as_a_table():
    page = read(LOG)._repr_html_()
    assert "3 certified" in page and page.count("<tr>") == 4 and "<td>1.25" in page


def test_figures_of_a_log():
    log = read(LOG)
    assert [log.certified_accuracy(radius) for radius in (0, 0.5, 0.51, 2)] == [0.5, 0.5, 0.25, 0]
    assert (log.acr, log.abstention_rate, log.settings) == (1.75 / 4, 0.25, None)
    assert log.to_frame()["time"].tolist() == [15.4, 15.6, 1, 62.5]
    assert summarize({"a": log}, [1]).to_dict("records") == [
        {"model": "a", "r = 1": 0.25, "average radius": 1.75 / 4, "abstained": 0.25}
    ]
    with pytest.raises(SetupError, match="at least 0"):
        log.certified_accuracy(-1)


def test_format_1_stays_readable():
    run = read(FORMAT_1)
    assert (run.settings.sigma, run.settings.radii, run.stopped_early) == (0.25, (0.0, 0.25), True)
    assert run.to_frame()["status"].tolist() == ["skipped", "certified"]
    assert run.curve().to_dict("list") == {"radius": [0, 0.25], "certified accuracy": [0.5, 0.5]}


def test_a_run_that_stopped_early_is_known_for_it_without_its_first_line():
    with pytest.raises(SetupError, match="early"):
        _ = read(FORMAT_1.split("\n", 1)[1]).acr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LOG.replace("\n", "\r\n"), "utf-8-sig"),
        (LOG.replace("\n", "\r"), "utf-16"),
        (LOG.replace("\t", ","), "utf-8"),
        (LOG.replace("\n60", "\n60.000"), "utf-8"),
        (LOG.replace(".", ",").replace("\t", ";"), "utf-8"),
        ("Résultats\n\n" + LOG.upper().replace("\n", "\t\n\n"), "cp1252"),
        (LOG.replace("\t", "   ").rstrip(), "utf-8"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(text, encoding):
    assert rows(read(text, encoding)) == rows(read(LOG))


def test_a_broken_last_row_is_left_out_with_a_warning():
    with pytest.warns(DFDLWarning, match="broken last row"):
        assert len(read(LOG + "80\t1\t1\t0.7")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no certificate file"),
        (LOG.split("\n")[0], "no finished row"),
        (LOG.replace("0.5", "half"), "line 2: radius is 'half'"),
        (LOG.replace("0.5", "nan"), "line 2: radius is 'nan'"),
        (LOG.replace("0.9\t0", "0.9\t1"), "line 4: correct is 1"),
        (LOG.replace("\n20", "\n0"), "line 3: example 0 appears twice"),
        (LOG.replace("\t0.0\t0\t15.6", ""), "line 3: it has fewer cells"),
        (FORMAT_1.replace("sigma=0.25", ""), "settings at the top"),
        (FORMAT_1.replace("format=1", "format=x"), "format version 'x'"),
    ],
)
def test_a_damaged_file_names_its_fault(text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_missing_file_is_named():
    with pytest.raises(DataError, match=r"Cannot read nowhere.tsv"):
        Certificates.read("nowhere.tsv")


def test_pandas_reads_the_file():
    found = certify(HalfPlane(), at_margins([0.3, 0]), 0.5, n=200, out="deep/run.tsv")
    pd.testing.assert_frame_equal(pd.read_csv("deep/run.tsv", sep="\t", comment="#"), found.to_frame())


def test_the_plot_draws_the_curve_and_keeps_names_as_text():
    log = read(LOG)
    (line,) = log.plot("curve.png").axes[0].lines
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")
    assert list(line.get_ydata()) == [log.certified_accuracy(radius) for radius in line.get_xdata()]
    assert line.get_ydata()[-1] == 0
    legend = plot_certificates({"_a": log, r"$\b$": log}, "two.png").axes[0].get_legend()
    assert len(legend.get_texts()) == 2


@pytest.mark.realdata
def test_radii_and_a_tolerance_save_what_they_should_on_cohens_probabilities(real_data):
    one_radius, four_radii, curve = savings(replayed(real_data), seed=0)
    assert one_radius["times fewer passes"] > 85
    assert four_radii["times fewer passes"] > 15
    assert max(one_radius["accuracy lost"], four_radii["accuracy lost"]) <= 0.005
    assert (curve["times fewer passes"] > 2.5, curve["share of the average radius lost"] < 0.02) == (True, True)
