"""Train two Iris classifiers, and lay them out beside their two ensembles.

python examples/ensemble/make.py target/ensemble
berth serve target/ensemble --default-model both
curl localhost:8080/invocations -H 'Content-Type: text/csv' -d '5.1,3.5,1.4,0.2'
"""

import shutil
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_iris
from torch import nn

folder, iris = Path(sys.argv[1]), load_iris()
rows, labels = torch.tensor(iris.data).float(), torch.tensor(iris.target)
torch.manual_seed(0)
members = {
    "linear": nn.Linear(4, 3),
    "deep": nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)),
}
for name, model in members.items():
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(200):
        torch.autograd.backward(nn.functional.cross_entropy(model(rows), labels))
        optimiser.step()
        optimiser.zero_grad()
    (folder / name).mkdir(parents=True, exist_ok=True)
    scorer = nn.Sequential(model, nn.Softmax(1)).eval()
    torch.jit.save(torch.jit.trace(scorer, rows), folder / name / "model.pt")
for name in ("both", "mean"):
    shutil.copytree(Path(__file__).with_name(name), folder / name, dirs_exist_ok=True)
