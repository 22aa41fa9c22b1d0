"""Which weights run, in a form for logs, `/v1/models` and a tarball's manifest."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # which could forge a line of the log


@dataclass(frozen=True, slots=True)
class Identity:
    """The name and version of weights, and of all that went into them."""

    name: str  # safe to show
    version: str = ""  # its kind and value, such as "commit 12fd25f..." or "sha256 9c1e0a..."
    packed_from: "Identity | None" = None  # as the manifest of `cog-llm pack` states it
    adapters: "tuple[Identity, ...]" = ()  # merged in, in this order
    tokenizer: "Identity | None" = None  # if it is not the model's own

    def __str__(self) -> str:
        text = f"{self.name} ({self.version})" if self.version else self.name
        if self.packed_from:
            text += f" [packed from {self.packed_from}]"
        for adapter in self.adapters:
            text += f" + adapter {adapter}"
        if self.tokenizer:
            text += f" + tokenizer {self.tokenizer}"
        return text

    def as_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"name": self.name, "version": self.version}
        if self.packed_from:
            content["packed_from"] = self.packed_from.as_json()
        if self.adapters:
            content["adapters"] = [adapter.as_json() for adapter in self.adapters]
        if self.tokenizer:
            content["tokenizer"] = self.tokenizer.as_json()
        return content

    @classmethod
    def from_json(cls, content: Any) -> "Identity":
        """Read what `as_json` wrote. Raises ValueError for anything else."""
        match content:
            case {"name": str(name), "version": str(version)}:
                packed_from = content.get("packed_from")
                adapters = content.get("adapters", [])
                tokenizer = content.get("tokenizer")
                if isinstance(adapters, list):
                    return cls(
                        _CONTROLS.sub("?", name),
                        _CONTROLS.sub("?", version),
                        cls.from_json(packed_from) if packed_from else None,
                        tuple(map(cls.from_json, adapters)),
                        cls.from_json(tokenizer) if tokenizer else None,
                    )
        raise ValueError("it does not name weights")

    def without_paths(self) -> "Identity":
        """Return a copy for clients to see, with each local path cut to its last part."""
        return replace(
            self,
            name=Path(self.name).name if self.name.startswith("/") else self.name,
            adapters=tuple(adapter.without_paths() for adapter in self.adapters),
            tokenizer=self.tokenizer.without_paths() if self.tokenizer else None,
        )
