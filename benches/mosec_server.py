"""mosec's side: one real forward call for each batch. Its arguments are mosec's own."""

import os
from typing import Any

import mosec
import torch

BATCH = int(os.environ["BATCH"])


class Model(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        torch.set_num_threads(1)
        self.model = torch.jit.load(os.environ["MODEL"])

    def forward(self, data: Any) -> Any:
        bodies = data if BATCH > 1 else [data]
        with torch.inference_mode():
            rows = self.model(torch.tensor([row for body in bodies for row in body]))
        answers = [own.tolist() for own in rows.split([len(body) for body in bodies])]
        return answers if BATCH > 1 else answers[0]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Model, num=1, max_batch_size=BATCH, max_wait_time=1)
    server.run()
