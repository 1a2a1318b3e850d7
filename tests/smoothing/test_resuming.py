from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import Certificates, certify
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins, rows, seven_examples, small_mlp

OUT = Path("run.tsv")


def run(**change):
    return certify(**{"model": small_mlp(), "dataset": seven_examples(), "sigma": 0.5, "n": 400, "out": OUT, **change})


def test_rows_reach_the_file_as_they_finish():
    lines = []
    run(
        model=nn.Sequential(
            Function(lambda x: lines.append(OUT.exists() and OUT.read_text().count("\n")) or x), small_mlp()
        )
    )
    assert sorted(set(lines)) == [0, 2, 3, 4, 5, 6, 7, 8]


def test_a_file_cut_anywhere_resumes_to_the_same_rows():
    expected, whole = rows(run()), OUT.read_bytes()
    second_line, last_row = whole.index(b"\n") + 1, whole.rindex(b"\n", 0, -1) + 1
    for cut in (0, 10, second_line - 1, second_line, second_line + 9, *range(last_row - 1, len(whole), 5)):
        OUT.write_bytes(whole[:cut])
        assert rows(run()) == rows(Certificates.read(OUT)) == expected


def test_a_half_written_last_row_costs_only_that_row():
    run()
    whole = OUT.read_text()
    OUT.write_text(whole[:-25])
    with pytest.warns(DFDLWarning, match="6 of 7 examples"):
        assert len(Certificates.read(OUT)) == 6
    model = Recorder(small_mlp())
    run(model=model, batch_size=64)
    assert len(model.seen()) == 500
    assert OUT.read_text().splitlines()[:-1] == whole.splitlines()[:-1]


def other_weights():
    model = small_mlp()
    model[0].weight.data[3, 3] += 1e-12
    return model


def other_data(part):
    data = seven_examples()
    data.tensors[part][-1] = data.tensors[part][-1] * 0 + (data.tensors[1][-1] + 1) % 3
    return data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": other_weights()}, "its weights differ"),
        ({"model": small_mlp(nn.ReLU)}, "its logits differ"),
        ({"dataset": other_data(0)}, "another data set"),
        ({"dataset": other_data(1)}, "another data set"),
        ({"dataset": list(seven_examples())[::-1]}, "another data set"),
        ({"dataset": list(seven_examples())[:6]}, r"examples=7 \(now 6\)"),
        ({"sigma": 0.25}, r"sigma=0.5 \(now 0.25\)"),
        ({"n": 500}, r"n=400 \(now 500\)"),
        ({"n0": 50}, "n0=100"),
        ({"failure_prob": 0.01}, "failure_prob=0.001"),
        ({"radii": [0.5]}, "radii=none"),
        ({"seed": 1}, "seed=0"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(change, message):
    run()
    OUT.write_bytes(kept := OUT.read_bytes()[:-70])
    with pytest.raises(SetupError, match=message):
        run(**change)
    assert OUT.read_bytes() == kept


@pytest.mark.parametrize(("old", "new"), [("device=cpu", "device=cuda"), ("block=100", "block=64")])
def test_noise_from_another_generator_is_refused(old, new):
    run(trainer=L.Trainer(accelerator="cpu", logger=False))
    OUT.write_text(OUT.read_text().replace(old, new))
    with pytest.raises(SetupError, match=new):
        run(trainer=L.Trainer(accelerator="cpu", logger=False))


@pytest.mark.parametrize("text", ["my notes", "my notes\n", "idx\tlabel\tpredict\tradius\tcorrect\n0\t1\t1\t0.5\t1\n"])
def test_someone_elses_file_is_left_alone(text):
    OUT.write_text(text)
    with pytest.raises(DataError, match="not a file as certify writes them"):
        run()
    assert OUT.read_text() == text


def test_a_newer_format_is_refused_by_name():
    run()
    OUT.write_text(OUT.read_text().replace("format=3", "format=4"))
    for use in (run, lambda: Certificates.read(OUT)):
        with pytest.raises(DataError, match=r"format version 4.*Upgrade"):
            use()


def test_a_file_that_windows_gave_other_line_ends_resumes():
    expected = rows(run())
    OUT.write_bytes(b"\xef\xbb\xbf" + OUT.read_bytes().replace(b"\n", b"\r\n")[:-60])
    assert rows(run()) == rows(Certificates.read(OUT)) == expected


def test_a_second_writer_is_refused():
    def intrude(x):
        if OUT.exists():
            run()
        return x

    with pytest.raises(DataError, match="Another run is writing"):
        run(model=nn.Sequential(Function(intrude), small_mlp()))


def test_an_error_keeps_the_rows_before_it():
    model, data = Function(lambda x: HalfPlane()(x.where(x < 50, torch.nan))), at_margins([1, 2, 100, 3])
    with pytest.raises(SetupError, match="example 2"):
        run(model=model, dataset=data)
    with pytest.warns(DFDLWarning, match="2 of 4"):
        assert Certificates.read(OUT).to_frame()["idx"].tolist() == [0, 1]


def test_a_run_that_failed_before_its_first_row_does_not_block_the_mended_one():
    with pytest.raises(DataError, match="label 9"):
        run(dataset=[(seven_examples()[0][0], 9)])
    assert rows(run()) == rows(Certificates.read(OUT))


def test_ctrl_c_stays_a_keyboard_interrupt_and_the_run_resumes():
    def interrupt(x):
        if OUT.exists() and OUT.read_text().count("\n") == 5:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        run(model=nn.Sequential(Function(interrupt), small_mlp()))
    assert rows(run(batch_size=1)) == rows(run(out=None))


def test_each_output_has_its_own_file_and_resumes_on_its_own():
    model, data = Function(lambda x: {"main": HalfPlane()(x), "../a b": HalfPlane()(-x)}), at_margins([1, -2, 0.2])
    expected = {name: rows(found) for name, found in run(model=model, dataset=data).items()}
    odd, main = sorted(Path().iterdir())
    assert (odd.name, main.name) == ("run...%2Fa%20b.tsv", "run.main.tsv")
    untouched = odd.read_bytes()
    main.write_bytes(main.read_bytes()[:-60])
    assert {name: rows(found) for name, found in run(model=model, dataset=data).items()} == expected
    assert rows(Certificates.read(main)) == expected["main"]
    assert odd.read_bytes() == untouched


def test_a_random_base_classifier_resumes():
    model = Function(lambda x: HalfPlane()(x) + torch.randn(len(x), 2))
    assert rows(run(model=model, dataset=at_margins([1]))) == rows(run(model=model, dataset=at_margins([1])))
