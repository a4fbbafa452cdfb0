"""Turn a CSV file of reviews into a line of JSON for each, which fits schema.json.

The reviews in reviews.csv were written by a model.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

SCHEMA = json.loads(Path(__file__).with_name("schema.json").read_text())
TASK = "Give this review's product, its sentiment, and whether it wants a refund, as JSON.\n\n"


def request(review: str) -> str:
    messages = [{"role": "user", "content": TASK + review}]
    wanted = {"type": "json_schema", "json_schema": {"name": "review", "schema": SCHEMA}}
    body = {"messages": messages, "response_format": wanted, "temperature": 0, "max_tokens": 200}
    return json.dumps(body) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="with the columns id and review")
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--berth", default="berth")
    options = parser.parse_args()
    with options.table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder, "requests.jsonl")
        requests.write_text("".join(request(row["review"]) for row in rows))
        command = [options.berth, "transform", options.model, "--input", requests]
        subprocess.run([*command, "--output", folder], check=True, stdout=sys.stderr)
        with Path(folder, "requests.jsonl.out").open(encoding="utf-8") as replies:
            for row, reply in zip(rows, replies, strict=True):
                [choice] = json.loads(reply)["choices"]
                # Only an answer that has run out of tokens can break the schema.
                is_whole = choice["finish_reason"] == "stop"
                record = json.loads(choice["message"]["content"]) if is_whole else {"error": "cut"}
                print(json.dumps({"id": row["id"]} | record))


if __name__ == "__main__":
    main()
