"""Train the example model that is embedded in berth, and write it to model.pt.

The data is R. A. Fisher's Iris set, as scikit-learn ships it. A row is sepal length, sepal width,
petal length and petal width in centimetres. The answer is the probability of setosa, versicolor
and virginica.
"""

import io
import zipfile
from pathlib import Path

import torch
from sklearn.datasets import load_iris
from torch import Tensor, nn


class Iris(nn.Module):
    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.deviation = nn.Buffer(deviation)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, measurements: Tensor) -> Tensor:
        logits: Tensor = self.layers((measurements - self.mean) / self.deviation)
        return logits.softmax(dim=-1)


def main() -> None:
    torch.manual_seed(0)
    features, labels = load_iris(return_X_y=True)
    rows, species = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
    held_out, training = torch.randperm(len(rows)).tensor_split([30])

    model = Iris(rows[training].mean(0), rows[training].std(0))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    for _ in range(200):
        optimiser.zero_grad()
        loss = nn.functional.nll_loss(model(rows[training]).log(), species[training])
        torch.autograd.backward(loss)
        optimiser.step()

    model.eval()
    right = int((model(rows[held_out]).argmax(1) == species[held_out]).sum())
    print(f"{right} of {len(held_out)} held-out flowers are right")
    save_without_source_paths(torch.jit.trace(model, rows[:1]), Path(__file__).parent / "model.pt")


def save_without_source_paths(traced: torch.jit.ScriptModule, path: Path) -> None:
    """Leave out the debug records, which hold the paths of the machine that made the trace."""
    saved = io.BytesIO()
    torch.jit.save(traced, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.infolist():
            if not member.filename.endswith(".debug_pkl"):
                target.writestr(member, source.read(member))


if __name__ == "__main__":
    main()
