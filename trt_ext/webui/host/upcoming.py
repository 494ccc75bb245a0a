"""One pass of the picture that txt2img or img2img is set up to make."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from modules import sd_models, shared

from ...profiles.profile import CHUNK_TOKENS, call_shape
from ...program.shapes import Shape


@dataclass(frozen=True)
class Upcoming:
    stage: Literal["txt2img", "hires", "img2img"]
    width: int
    height: int
    batch: int = 1
    steps: int = 20
    cfg_scale: float = 7.0
    prompt: str = ""
    negative: str = ""
    styles: tuple[str, ...] = ()
    checkpoint: str = ""  # of a refiner or of hires fix; otherwise the chosen one
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def setting(self, key: str) -> Any:
        """None for one that this host lacks."""
        return self.overrides.get(key, getattr(shared.opts, key, None))

    def uses(self, network: str) -> bool:
        """An extra network, "lora" or "hypernet", in the prompt or in a style."""
        prompt = shared.prompt_styles.apply_styles_to_prompt(self.prompt, list(self.styles))
        return f"<{network}:" in prompt

    @property
    def merges_tokens(self) -> bool:
        own = {"txt2img": "", "hires": "_hr", "img2img": "_img2img"}[self.stage]
        return any(self.setting(f"token_merging_ratio{end}") for end in (own, ""))

    def shapes(self) -> tuple[Shape, Shape]:
        """Of all the prompt's rows, and of the negative's. The host puts them into calls."""
        model = id(sd_models.model_data.sd_model)  # each counts with its own tokenizer
        parts = len(re.split(r"\bAND\b", self.prompt))

        def shape(text: str, rows: int, is_positive: bool) -> Shape:
            tokens = _tokens(text, self.steps, self.styles, is_positive, model)
            return call_shape(1, self.width, self.height, tokens)._replace(rows=rows)

        return shape(self.prompt, parts * self.batch, True), shape(self.negative, self.batch, False)


class _NotCounted(Exception):
    """No text encoder is loaded yet. Unlike a result, this is not kept in the cache."""


@lru_cache(maxsize=16)
def _count(text: str, steps: int, styles: tuple[str, ...], is_positive: bool, model: int) -> int:
    from modules import ui  # which is still being imported when extensions load

    counter = ui.update_token_counter(text, steps, list(styles), is_positive=is_positive)
    if not (match := re.search(r"\d+/(\d+)", counter)):
        raise _NotCounted
    return int(match[1])


def _tokens(text: str, *facts: Any) -> int:
    """As the counter in the prompt's corner has it, which the user may have switched off."""
    try:
        return _count(text, *facts)
    except _NotCounted:
        return CHUNK_TOKENS
