"""Training the upscaler on several ranks. training_ranks.py has what each of them runs."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import jobs
from lightkiln.upscaler import load_weights

PROGRAMS = Path(__file__).with_name("training_ranks.py")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a program's folder, and what each rank saw."""

    @cache
    def run(program, size, device):
        folder = tmp_path_factory.mktemp(program)
        for rank in jobs.by_hand(size, PROGRAMS, program, folder, device):
            assert rank.returncode == 0, rank.stderr
        return folder, [pickle.loads((folder / f"{at}.pickle").read_bytes()) for at in range(size)]

    return run


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


def test_two_ranks_step_on_the_mean_of_their_gradients_and_stay_identical(torch, run, device):
    _, (first, second) = run("pair", 2, device)
    assert len(first["gradients"]) == 6
    for (own, mean), (other, _) in zip(first["gradients"], second["gradients"], strict=True):
        own, other = (each / np.linalg.norm(each.astype(float)) for each in (own, other))
        assert own @ other < 0.999  # they drew other frames
        assert np.linalg.norm(mean - (own + other) / 2) < 1e-4  # a float32 sum of 200,000 squares
    assert np.isnan(first["spoiled"]).all()
    assert same(first["weights"], second["weights"])


def test_rank_0_alone_writes_and_reports_and_its_errors_reach_the_other(torch, run):
    folder, (first, second) = run("pair", 2, "cpu")
    assert [file.name for file in folder.glob("*.checkpoint")] == ["0.checkpoint"]
    assert [now.step for now in first["reports"]] == [1, 2, 3, 4, 5, 6]
    assert second["reports"] == []
    assert "0.checkpoint exists" in first["errors"][0]
    assert second["errors"][0] == f"rank 0 stopped: {first['errors'][0]}"
    for rank in first, second:
        assert "ranks 0 and 1 differ in seed" in rank["errors"][1]


def test_a_group_of_one_trains_as_a_process_alone(torch, run, device):
    _, (seen,) = run("single", 1, device)
    assert seen["backends"] == [None] * 2 + ["nccl" if device == "cuda" else "gloo"] * 2
    assert [now.skipped_steps for now in seen["reports"]] == [0] * 4
    psnr = [now.psnr for now in seen["reports"]]
    assert psnr[2] == pytest.approx(psnr[0], abs=0.05)
    if device == "cpu":  # a GPU sums gradients in any order, which the optimiser magnifies
        assert same(*seen["weights"])


def test_a_job_whose_rank_is_killed_goes_on_from_its_checkpoint(torch, run, tmp_path):
    (tmp_path / "out").mkdir()
    job = jobs.torchrun("--max-restarts=1", PROGRAMS, "killed", tmp_path)
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["ranks"] == 2
    assert (tmp_path / "steps of rank 1").read_text() == "000" + "1111"  # 1 to 3, then 3 to 6
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["mine.lku"]
    unbroken = run("pair", 2, "cpu")[1][0]["weights"]
    assert same(load_weights(tmp_path / "out/mine.lku").tensors, unbroken)
