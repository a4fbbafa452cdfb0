"""The peer of `berth transform`: MODEL INPUT OUTPUT, in chunks."""

import sys

import pandas as pd
import torch

model = torch.jit.load(sys.argv[1]).eval()
with open(sys.argv[3], "w") as output, torch.inference_mode():
    for chunk in pd.read_csv(sys.argv[2], header=None, dtype="float32", chunksize=100_000):
        answers = model(torch.tensor(chunk.to_numpy()))
        pd.DataFrame(answers.numpy()).to_csv(output, header=False, index=False)
