"""The pretrained ResNet-18, packed as SageMaker wants it, and many callers to check it with."""

import tarfile

import numpy as np
import torch

from support.models import assert_close, rows
from support.server import answer, from_npy, npy, together, v2_outputs

CALLERS = 32


def pack(model, folder):
    torch.jit.save(torch.jit.trace(model, torch.zeros(1, 3, 224, 224)), folder / "model.pt")
    with tarfile.open(folder / "model.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(folder / "model.pt", "model.pt")
    return folder / "model.tar.gz"


def check_concurrent_callers(client, model):
    """Each caller has its own image, and one of three protocols. Returns the largest error."""
    images = [rows(1, 3, 224, 224, seed=seed) for seed in range(CALLERS)]
    with torch.no_grad():
        wanted = [model(torch.from_numpy(image)).numpy() for image in images]
    assert np.abs(wanted[0] - wanted[1]).max() > 1e-2, "crossed answers would go unseen"

    def call(index, image):
        if index % 4 == 0:
            return lambda: np.array(answer(client.invoke(image.tolist())))
        if index % 4 == 1:
            return lambda: v2_outputs(client.infer({"x": image}))["output_0"]
        return lambda: from_npy(client.invoke(npy(image), "application/x-npy", "application/x-npy"))

    answers = together([call(index, image) for index, image in enumerate(images)])
    assert_close(answers, wanted, 1e-4)
    assert client.metric("batch_requests_sum") == CALLERS
    return np.abs(np.array(answers) - wanted).max()
