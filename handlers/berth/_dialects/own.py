"""berth's own interface: load(folder, device), and handle(model, requests)."""

from pathlib import Path
from typing import Any

from berth import Error, Request
from berth._dialect import Dialect, Setup, import_file


class Own(Dialect):
    gains_from_batches = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.module = import_file(Path(setup.entry))
        if not hasattr(self.module, "handle"):
            raise Error(f"{setup.entry} needs a function handle(model, requests)")
        load = getattr(self.module, "load", None)
        self.model = load(Path(setup.weights), setup.device) if load else None

    def answer_all(self, requests: list[Request]) -> list[Any]:
        try:
            outcomes = self.module.handle(self.model, list(requests))
        except Exception as error:
            return [error] if len(requests) == 1 else self.one_by_one(requests)
        if isinstance(outcomes, list) and len(outcomes) == len(requests):
            return outcomes
        problem = "handle must return a list with one response for each request"
        if len(requests) == 1:
            return [Error(problem, 500)]
        self.warn_of_retries(problem)
        return self.one_by_one(requests)

    def one_by_one(self, requests: list[Request]) -> list[Any]:
        return [self.answer_all([request])[0] for request in requests]


load = Own
