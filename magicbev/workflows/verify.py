"""Check each label against its picture, and keep the samples that pass."""

from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from magicbev.data.nuscenes import DatasetWriter
from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError
from magicbev.heads import Head
from magicbev.journal import Journal
from magicbev.scene import Clip
from magicbev.scene.scene import Lazy
from magicbev.storage import require_apart
from magicbev.workflows.inspection import Inspector
from magicbev.workflows.judging import Judge
from magicbev.workflows.processes import team
from magicbev.workflows.references import Counterparts, open_reference
from magicbev.workflows.results import conclude

FORMAT_VERSION = 1


def verify(
    data: str | Path,
    out: str | Path,
    head: str | Head = "bevdet",
    *,
    split: str | None = None,
    reference: str | Path | None = None,
) -> dict[str, Any]:
    """Write `verify.json` and a dataset of the accepted samples to `out`, and return the first.

    Run again, it resumes. Under `accelerate launch` each process checks some of the clips.

    Args:
        head: the judge: `NAME`, `NAME=WEIGHTS` or a head that finds boxes.
        reference: true images with their labels, to calibrate it on. Generated data finds its source's by itself.
    """
    out, processes = Path(out), team()
    Journal.check(out)
    require_apart(out, data)
    source, warnings = open_source(data, split), list[str]()
    if source.imagery is None:
        raise InputError(f"{data} is only a layout. Draw it with `magicbev generate`, and verify what that writes.")
    judge, trusted = Judge.of(head, source.imagery, processes.device), open_reference(source, reference, warnings)
    counterparts = Counterparts(trusted) if trusted else None
    if trusted is None and source.imagery == "real" and source.drawn is None:
        warnings.append("The judge is calibrated on this data itself, so a fault that is common in it goes unseen.")
        trusted = source
    inspector = Inspector(judge, trusted, source.imagery)
    warnings += judge.doubts(source.imagery, (clip[0].rig for clip in source.clips[:50]))
    protocol = source.identity | {"judge": inspector.record}
    journal = Journal(out, protocol, processes)

    def work(number: int) -> list[dict[str, Any]]:
        clip = source.clips[number]
        pairs = ((scene, counterparts.of(clip, scene) if counterparts else None) for scene in clip.frames)
        return [{"token": scene.token, "clip": clip.name} | inspector.verdict(scene, true) for scene, true in pairs]

    with journal.open():
        clips = list(journal.results(work, len(source.clips), "Verifying", "clip"))
        result = _summary([sample for own in clips for sample in own])
        if not inspector.calibration.faint:
            warnings.append("The judge finds no kind of object reliably on true images, so it could check no label.")
        if result["accepted"]:
            _copy_accepted(source, clips, inspector.record, journal)
        else:
            warnings.append("No sample was accepted, so there is no filtered dataset.")
        protocol |= {"calibration": asdict(inspector.calibration), "warnings": warnings}
        result = {"format_version": FORMAT_VERSION, "protocol": protocol} | result
        if processes.is_main_process:
            conclude(out / "verify.json", result)
    return result


def _summary(samples: list[dict[str, Any]]) -> dict[str, Any]:
    classes: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        for label, counts in sample.pop("objects").items():
            total = sum(counts.values())
            classes[label].update(counts | {"labels": total, "kept": total * sample["accepted"]})
    by_class = {
        label: dict(own) | {"acceptance": own["kept"] / own["labels"]} for label, own in sorted(classes.items())
    }
    accepted = sum(sample["accepted"] for sample in samples)
    return {"accepted": accepted, "rejected": len(samples) - accepted, "classes": by_class, "samples": samples}


def _copy_accepted(
    source: Source, verdicts: list[list[dict[str, Any]]], judge: dict[str, Any], journal: Journal
) -> None:
    """Their files are copied as they are, and the record of how they were made goes with them."""
    kept = [[frame for frame, sample in enumerate(own) if sample["accepted"]] for own in verdicts]
    clips: list[Clip] = [
        replace(clip, frames=Lazy(clip.__getitem__, frames))
        for clip, frames in zip(source.clips, kept, strict=True)
        if frames
    ]
    record = {
        key: value for key, value in source.record.items() if key not in ("format_version", "magicbev", "diversity")
    }
    details = {sample["token"]: sample for sample in record.pop("samples", ())}
    record |= {"imagery": source.imagery, "split": source.split, "held_out": source.is_held_out, "verified_by": judge}
    writer = DatasetWriter(journal.out, clips, record, source.dataset, journal=journal)
    for key in tqdm(writer.pending(), "Copying", unit="sample", disable=not journal.team.is_main_process):
        scene = clips[key[0]][key[1]]
        writer.add(key, scene, None, details.get(scene.token, {}))
    journal.team.wait_for_everyone()
    if journal.team.is_main_process:
        writer.finish()
