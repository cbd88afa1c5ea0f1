"""What only another device would meet, with that device's part mocked."""

from datetime import timedelta

import pytest
import torch

import url_models as um
from url_models import devices


def test_a_device_without_float64_is_refused_at_once(teachers, monkeypatch):
    def refuse(tensor):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    monkeypatch.setattr(torch.Tensor, "double", refuse)
    with pytest.raises(um.UserError, match="has no float64"):
        um.FewShotClassifier(teachers[0], device="cpu")


def test_processes_wait_for_a_long_evaluation(monkeypatch):
    options = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **given: options.update(given))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with devices.process_group(torch.device("cpu")):
        assert options["timeout"] >= timedelta(days=1)


def test_an_export_is_checked_without_tf32(teachers, folders, tmp_path):
    model, seen = um.FewShotClassifier(teachers[0], "ncc").fit(folders[0] / "val"), []
    before = torch.backends.cudnn.conv.fp32_precision
    hook = torch.nn.modules.module.register_module_forward_hook
    with hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision)):
        model.export(tmp_path / "model.pt2")
    assert "ieee" in seen
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"
