"""Experiments that take a second or two, on a few synthetic scenes."""

import json

import safetensors.torch
import tomli_w
import torch

from data.synthetic import scenes
from models.detector.task import Detection
from server_app.experiment import merged


def write_detection_experiment(folder, train=8, val=3):
    scenes.write_scenes(folder / "scenes", train=train, val=val, test=4)
    quick = {"task": "detection", "rounds": 2, "local-steps": 2, "batch-size": 2}
    quick["resources"] = {"cpus-per-client": 1, "device": "cpu"}
    path = folder / "detection.toml"
    path.write_text(tomli_w.dumps(merged(Detection.demo(folder / "scenes"), quick)))
    return path


def weights(run_folder):
    return safetensors.torch.load_file(run_folder / "model/model.safetensors")


def same_weights(one_run, another):
    a, b = weights(one_run), weights(another)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def largest_difference(one_run, another):
    a, b = weights(one_run), weights(another)
    return max(float((a[key] - b[key]).abs().max()) for key in a | b)


def metrics(run_folder):
    return [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]
