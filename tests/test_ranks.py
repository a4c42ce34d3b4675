"""Which GPU a rank takes, on a machine that is made to seem to have four."""

import pytest

from lightkiln import _native
from lightkiln.cli import batch_item
from lightkiln.ranks import local_device


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(_native, "cuda_state", lambda: (13000, 13000, 4, 0, ""))
    monkeypatch.setattr(_native, "current_gpu", lambda: 2)


@pytest.mark.parametrize(
    ("local_rank", "device", "expected"),
    [
        ("0", None, "cuda:0"),
        ("3", None, "cuda:3"),
        ("5", "CUDA", "cuda:1"),
        ("3", "cuda:0", "cuda:0"),
        ("3", "cpu", "cpu"),
        ("", None, "cuda:2"),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, local_rank, device, expected):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert local_device(device) == expected


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="the last GPU is cuda:3"):
        local_device("cuda:4")
    with pytest.raises(ValueError, match="device must be"):
        local_device("gpu")
    monkeypatch.setenv("LOCAL_RANK", "-1")
    with pytest.raises(ValueError, match="LOCAL_RANK must be a whole number"):
        local_device(None)


def test_an_item_sees_only_the_gpu_of_its_rank(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert batch_item._environment("cuda:3")["CUDA_VISIBLE_DEVICES"] == "3"
    assert "CUDA_VISIBLE_DEVICES" not in batch_item._environment("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-8f6a,4")
    assert batch_item._environment("cuda:2")["CUDA_VISIBLE_DEVICES"] == "GPU-8f6a"
