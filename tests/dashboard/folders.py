"""Small run folders, written field by field as the formats describe them."""

import base64
import csv
import io
import json
import math

import numpy as np
from PIL import Image
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from lightning_pergrad.output import formats

NAN = math.nan
LAYERS = ("net.a", "net.b")
CAUSES = ("label", "input", "rare", "duplicate", "empty", "hard")


def line(step, norm=1.0, noise=(100, 80, 125), batch=16, optimizer=0, sq_norms=(1.0, 4.0), names=LAYERS, **fields):
    """A logging step whose median norm is `norm`."""
    rows = np.outer([1, 0.9, 0.9, 0.01, 0.01, 0.001], sq_norms)
    return {
        "step": step,
        "optimizer": optimizer,
        "quantiles": [norm * factor for factor in (0.3, 0.6, 1, 1.5, 2, 3)],
        "variance": norm,
        "noise": noise,
        "batch_size": batch,
        "usual_batch": batch,
        "coverage": 1.0,
        "layer_names": names,
        "layers": formats.pack(rows),
        **fields,
    }


def steady(last=200, **fields):
    return [line(step, **fields) for step in range(9, last, 10)]


def row(sample, score=1.0, cause="", **fields):
    usual = {"relative_loss": score, "input_oddness": 0.5, "mean_norm": 1.0, "visits": 3, "flags": 0, "rarity": 1.0}
    unknown = dict.fromkeys(("duplicate_of", "label", "suggested_label", "confidence"))
    return {"sample": sample, "score": score, "cause": cause, **usual, **unknown, "basis": "loss", **fields}


def outlier(step, position, sample, norm, **fields):
    return {
        **{"step": step, "optimizer": 0, "position": position, "sample": sample, "norm": norm, "threshold": 9.0},
        **{"layers": [["net.a", 0.5], ["net.b", 0.5]], "first_layer": "net.b", "preview": picture(), "size": 16},
        "ranked": [[position, sample, norm], *([at, 500 + at, 1 / (1 + at)] for at in range(16) if at != position)],
        **fields,
    }


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def picture(seed=0, shape=(8, 8), **fields):
    return {"png": png(np.random.default_rng(seed).integers(0, 255, shape)), "caption": "values 0 to 1", **fields}


def write(run, lines, flags=(), rows=(), outliers=(), previews=(), similar=(), status=(), label="pergrad", **details):
    """`rows` are in order of score, `previews` are by id, and `details` replace those that follow from the rest."""
    folder, previews = run / label, dict(previews)
    if not run.exists():
        EventFileWriter(str(run)).close()
    folder.mkdir(exist_ok=True)
    flags = [*flags, *([o[key] for key in ("step", "optimizer", "position", "sample", "norm")] for o in outliers)]
    by_cause = {cause: [each["sample"] for each in rows if each["cause"] == cause] for cause in CAUSES}
    top = [each for rank, each in enumerate(rows) if rank < 1000 or each["cause"]]
    covered = {"no_variance": None, "measured": 10, "uncovered": {}, "slow": {}, "coupled": []}
    stored = {
        "version": formats.VERSION,
        "status": [{"optimizer": 0, "step": lines[-1]["step"], **covered, **dict(status)}],
        "suspects": {name: [each[name] for each in top] for name in (rows[0] if rows else ())},
        "outliers": outliers,
        "samples": [[key, {"history": [[9, 2.0], [29, 3.0]], "preview": shown}] for key, shown in previews.items()],
    }
    if rows:
        counts = {cause: len(ids) for cause, ids in by_cause.items()}
        stored["audit"] = {"samples": len(rows), "basis": rows[0]["basis"], "compared": len(rows), "causes": counts}
        stored["audit"] |= {"by_cause": by_cause, "similar": similar}
        with (folder / formats.SAMPLES).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for each in rows:
                writer.writerow(each | {name: formats.to_cell(each[name]) for name in ("sample", "duplicate_of")})
    with (folder / formats.DETAILS).open("w") as file:
        json.dump(stored | details, file)
    with (folder / "history-0000-1.jsonl").open("w") as file:
        history = [{"version": formats.VERSION, "first_step": 0}, {"flags": flags}, *lines]
        file.write("\n".join(map(json.dumps, history)))


def ranked(count, name=int, **fields):
    return [row(name(rank), 2 - rank / count, **fields) for rank in range(count)]


def faulty(folder, names=None):
    rows = [
        *(row(sample, 9.0, "label", label=0, suggested_label=2, confidence=0.9) for sample in (2**62 + 1, 11, 12)),
        row(20, 5.0, "input", label=1, suggested_label=1),
        *ranked(1100, lambda rank: 100 + rank, label=1, suggested_label=1),
        row(30, 0.1, "duplicate", label=1, duplicate_of=31),
        row(40, 0.1, "rare", label=2, rarity=7.0),
        row(31, 0.1, "duplicate", label=1, duplicate_of=30),
    ]
    previews = {each["sample"]: picture(at) for at, each in enumerate(rows) if each["cause"]}
    write(folder, steady(), rows=rows, previews=previews, similar=[[40, [[20, 0.1], [1150, 0.2]]]], class_names=names)
