"""What Triton loads. It passes each batch to siglip_jax, which runs in a process of its own."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .relay import Answer, Request, Worker


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _require_usable_numpy()
        self.worker = Worker(Path(__file__).parent, args)
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self.families = {  # a counter lasts only as long as its family
            name: triton.MetricFamily(name, description, triton.MetricFamily.COUNTER)
            for name, description in self.worker.counters.items()
        }
        self.counters = {name: family.Metric(labels) for name, family in self.families.items()}

    def execute(self, requests: list[Any]) -> list[Any]:
        answers, counts = self.worker.ask([_request(request) for request in requests])
        for name, count in counts.items():
            self.counters[name].increment(count)
        return [_response(answer) for answer in answers]

    def finalize(self) -> None:
        self.worker.close()


def _require_usable_numpy() -> None:
    """A back end built for NumPy 1 repeats each tensor's first element under NumPy 2."""
    if np.__version__.startswith("1."):
        return
    probe = triton.Tensor.from_dlpack("probe", np.arange(2, dtype=np.float32))
    if probe.as_numpy().tolist() != [0, 1]:
        raise RuntimeError(f"this Triton garbles tensors under NumPy {np.__version__}; use NumPy 1")


def _request(request: Any) -> Request:
    inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    try:
        parameters = json.loads(request.parameters())
    except ValueError:  # not UTF-8; raising would fail the whole batch
        parameters = None
    return Request(inputs, list(request.requested_output_names()), parameters)


def _response(answer: Answer) -> Any:
    if isinstance(answer, str):
        error = triton.TritonError(answer, triton.TritonError.INVALID_ARG)
        return triton.InferenceResponse(error=error)
    return triton.InferenceResponse([triton.Tensor(*output) for output in answer.items()])
