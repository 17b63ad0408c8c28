"""The position cases as a file, for a port in another language, and its answers as another."""

import torch
from torch import Tensor

from mrope.schemes import Scheme
from mrope.schemes.formats import Format
from mrope.verification.cases import Case
from mrope.verification.placement import Answer, read_answer
from mrope.verification.report import Report
from mrope.verification.tensor_files import TensorFile

FORMAT = Format("mrope-position-probe", 1, {})
METADATA = {
    "format": FORMAT.name,
    "version": str(FORMAT.version),
    "about": "Each CASE.KEY is one key of a processor's batch. Save each case's positions as CASE.ids, "
    "[axes, batch, seq], and its decoding offsets as CASE.deltas, [batch]. "
    "Padded cases and deltas are optional.",
}


def tensors_of(cases: list[Case]) -> dict[str, Tensor]:
    return {f"{case.name}.{key}": value for case in cases for key, value in case.batch.items()}


def is_position_probe(probe: TensorFile) -> bool:
    return probe.metadata.get("format") == FORMAT.name


def check_unchanged(probe: TensorFile, cases: list[Case]) -> None:
    version = probe.metadata.get("version", "")
    FORMAT.upgrade({**probe.metadata, "version": int(version) if version.isdecimal() else version})
    made = tensors_of(cases)
    if made.keys() != probe.tensors.keys() or not all(
        probe[name].dtype == tensor.dtype and torch.equal(probe[name], tensor)
        for name, tensor in made.items()
    ):
        raise ValueError("the probe was written for another model, or changed since; write a new one")


def read_answers(outputs: TensorFile, scheme: Scheme, cases: list[Case], report: Report) -> dict[str, Answer]:
    answers = {}
    for case in cases:
        name = f"{case.name}.ids"
        if case.is_padded and name not in outputs.tensors:
            report.skipped.append(f"the {case.label} batch: the outputs hold no {name}")
            continue
        deltas = outputs.tensors.get(f"{case.name}.deltas")
        answers[case.name] = read_answer(f"for {case.name}, the outputs", scheme, case, outputs[name], deltas)
    return answers
