import shutil
from importlib import metadata

import torch

from magicbev.heads.bevdet import BEVDet
from magicbev.workflows import doctor
from tests.test_cli import run
from tests.test_heads import SMALL


def test_a_sound_machine_passes(drives, tiny_model, capsys):
    assert run("doctor", drives, "--model", tiny_model, "--head", "vidar") == 0
    said = capsys.readouterr().out
    assert all(text in said for text in (f"torch {metadata.version('torch')}", "16 samples in 2 clips", "All is well"))
    assert "one step of simulator imagery" in said and "head vidar: one frame" in said


def test_every_fault_is_named_with_its_cure(drives, tiny_model, tmp_path, monkeypatch):
    data, model = shutil.copytree(drives, tmp_path / "data"), shutil.copytree(tiny_model, tmp_path / "model")
    next(data.rglob("*.jpg")).write_text("cut short")
    next(model.glob("unet/*.safetensors")).write_text("cut short")
    head = BEVDet(**SMALL)
    next(head.parameters()).data.fill_(torch.nan)
    head.save_pretrained(tmp_path / "head")
    requires = metadata.requires("magicbev")
    monkeypatch.setattr(metadata, "requires", lambda name: [*requires, "tqdm>=9999"])
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    findings = doctor.doctor([str(data), "nowhere"], [str(model)], [f"bevdet={tmp_path / 'head'}"])
    faults = [finding.text for finding in findings if finding.state == "FAULT"]
    cures = ["pip install 'tqdm>=9999'", "Install the build", "copy it again", "Give a scene file", "again", "earlier"]
    assert len(faults) == len(cures) and all(cure in text for cure, text in zip(cures, faults, strict=True)), faults
    assert "5 of the checks failed" in run("doctor", "nowhere", "--model", model, "--head", "bevdett")
