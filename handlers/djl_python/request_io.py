"""What the formatters of a rolling batch take and give."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Token:
    id: int
    text: str
    log_prob: float | None = None
    special_token: bool | None = None

    def as_dict(self) -> dict[str, Any]:
        flag = {"special_token": True} if self.special_token else {}
        return {"id": self.id, "text": self.text, "log_prob": self.log_prob, **flag}


@dataclass
class Sequence:
    tokens: list[Token] = field(default_factory=list)
    top_tokens: list[list[Token]] = field(default_factory=list)
    cumulative_log_prob: float = 0.0
    finish_reason: str | None = None
    is_complete: bool = False
    _taken: int = 0

    def has_next_token(self) -> bool:
        return self._taken < len(self.tokens)

    def get_next_token(self) -> tuple[Token | None, bool, bool]:
        """Also whether it is the first, and whether the last."""
        if not self.has_next_token():
            return None, False, False
        self._taken += 1
        is_last = self.is_complete and not self.has_next_token()
        return self.tokens[self._taken - 1], self._taken == 1, is_last


@dataclass
class RequestInput:
    request_id: int = 0
    parameters: dict[str, Any] = field(default_factory=dict)
    tgi_compat: bool = False


@dataclass
class TextInput(RequestInput):
    input_text: Any = None
    adapters: Any = None
    tokenizer: Any = None


@dataclass
class RequestOutput:
    request_id: int
    input: RequestInput
    finished: bool = False


@dataclass
class TextGenerationOutput(RequestOutput):
    sequences: dict[int, Sequence] = field(default_factory=dict)
    best_sequence_index: int = 0
    prompt_tokens_details: list[Token] = field(default_factory=list)

    def set_next_token(
        self, token: Token, sequence_index: int = 0, is_last_token: bool = False
    ) -> None:
        sequence = self.sequences.setdefault(sequence_index, Sequence())
        sequence.tokens.append(token)
        sequence.cumulative_log_prob += token.log_prob or 0.0
        sequence.is_complete = is_last_token

    def get_tokens_as_dict(self, sequence_index: int = 0) -> list[dict[str, Any]]:
        return [token.as_dict() for token in self.sequences[sequence_index].tokens]
