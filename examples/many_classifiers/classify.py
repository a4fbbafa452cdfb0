"""Train three classifiers as LoRA adapters on one MiniLM, and ask all three in one request.

Each has its own labels, and the base has no head at all. It takes under a minute on two cores.
The training sentences were written and labelled by a model.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BASE = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 30
CLASSIFIERS = {
    "mood": {
        "pleased": ["Thanks, this is great.", "I love it.", "Wonderful service, well done."],
        "annoyed": ["This is terrible.", "I am fed up with you.", "What an awful experience."],
    },
    "team": {
        "billing": ["I was charged twice.", "Please send an invoice.", "Where is my refund?"],
        "delivery": ["My parcel is late.", "The courier came early.", "When will it be shipped?"],
        "accounts": ["I forgot my password.", "I cannot log in.", "Change my email address."],
        "repairs": ["The screen is cracked.", "It will not turn on.", "The battery is dead."],
    },
    "urgency": {
        "now": [
            "Fix it immediately!",
            "This is an emergency.",
            "It broke, and I need it right now.",
        ],
        "soon": ["Please answer this week.", "By Friday would be good.", "Within a few days."],
        "never": ["No reply is needed.", "Just letting you know.", "Thanks, that is all."],
    },
}
MESSAGES = [
    "I was charged twice, which is awful. Fix it right now, it is urgent!",
    "Just to say that the parcel came, and I love it.",
]


def train(examples: dict[str, list[str]], folder: Path) -> None:
    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(
        BASE, id2label=dict(enumerate(examples))
    )
    # PEFT saves no label names, so berth reads them from this file.
    base.config.save_pretrained(folder)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, task_type="SEQ_CLS"))
    texts = [text for own in examples.values() for text in own]
    labels = torch.tensor([index for index, own in enumerate(examples.values()) for _ in own])
    batch = AutoTokenizer.from_pretrained(BASE)(texts, padding=True, return_tensors="pt")
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(STEPS):
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(str(folder))


def ask(server: subprocess.Popen[bytes], port: int, message: str) -> list[dict[str, object]]:
    """One input for each adapter, and so one batch. It waits for the server to start."""
    body = json.dumps({"inputs": [message] * len(CLASSIFIERS), "adapters": list(CLASSIFIERS)})
    url = f"http://127.0.0.1:{port}/invocations"
    while server.poll() is None:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return list(json.load(urllib.request.urlopen(url, body.encode())))
        time.sleep(0.2)
    raise SystemExit("berth did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--berth", default="target/release/berth")
    parser.add_argument("--folder", type=Path, default=Path("target/many_classifiers"))
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    for name, examples in CLASSIFIERS.items():
        if not (options.folder / name / "adapter_config.json").exists():
            print(f"training {name}", flush=True)
            train(examples, options.folder / name)

    flags = [f"--adapters={options.folder}", f"--http-port={options.port}", "--log-level=warn"]
    with subprocess.Popen([options.berth, "serve", f"hf://{BASE}", *flags]) as server:
        try:
            for message in MESSAGES:
                print(f"\n{message}")
                for name, answer in zip(
                    CLASSIFIERS, ask(server, options.port, message), strict=True
                ):
                    print(f"  {name:>8}: {answer['label']} ({answer['score']:.2f})")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
