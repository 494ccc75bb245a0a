"""A conversion that the user runs in a shell: its script, and taking up the engines afterwards."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends.toolchain import Toolchain
from ..errors import BuildError
from ..profiles.spec import Spec
from ..program.tracer import Heavy
from ..store.recipe import Recipe
from ..store.store import Store
from .progress import Progress
from .trtexec import Trtexec, command, library_folder
from .workshop import Workshop

_PLAN, _FINISHED = "plan.json", "finished"


@dataclass(frozen=True)
class Script:
    shell: str
    text: str


def posix_script(folder: Path, libraries: Path, commands: Sequence[list[str]]) -> Script:
    """In a subshell, so that pasting it changes nothing in the user's own, and cannot close it."""
    before = '"${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}"'
    lines = [
        "set -e",
        f"cd {shlex.quote(str(folder))}",
        f"export LD_LIBRARY_PATH={before}{shlex.quote(str(libraries))}",
        *map(shlex.join, commands),
        f"touch {_FINISHED}",
    ]
    return Script("bash or zsh", "\n".join(["(", *lines, ")"]))


def powershell_script(folder: Path, libraries: Path, commands: Sequence[list[str]]) -> Script:
    def quote(word: object) -> str:  # PowerShell also takes typographic quotes for quotes
        return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", str(word)) + "'"

    lines = [
        "$ErrorActionPreference = 'Stop'",
        f"Set-Location -LiteralPath {quote(folder)}",
        f"$env:PATH += {quote(f'{os.pathsep}{libraries}')}",
        *(
            f"& {' '.join(map(quote, words))}; if ($LASTEXITCODE) {{ return }}"
            for words in commands
        ),
        f"[IO.File]::WriteAllText({quote(folder / _FINISHED)}, '')",
    ]
    return Script("PowerShell", "\n".join(["& {", *lines, "}"]))


@dataclass
class _Decided(Workshop):
    """Keeps the card's choices that the script was written for."""

    in_torch: tuple[Heavy, ...] = ()
    half_sums: tuple[Heavy, ...] = ()

    def measure(self, spec: Spec, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, in_torch=self.in_torch, half_sums=self.half_sums)


class HandBuild:
    """Its folder holds the latest script's graphs and plan, and what that script has built."""

    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.root / "by-hand"

    def write(self, workshop: Workshop, specs: Sequence[Spec]) -> Script:
        """On a card it first times TensorRT against torch, as converting would."""
        from ..graph.write import piece_model  # the WebUI's start must not pay for importing onnx

        program = workshop.program
        assert program
        if not (recipe := workshop.known_recipe(specs[0])):
            recipe = workshop.measure(specs[0], Recipe(workshop.toolchain, workshop.builder))
        pieces = {recipe.key(p): p for spec in specs for p in recipe.pieces(spec)}
        choices = recipe.in_torch, recipe.half_sums
        plan = program.path, program.arguments, choices, [s.to_json() for s in specs]
        commands = []
        workshop.progress.begin("Writing the graphs")
        with self._store.writing():
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            for key, piece in pieces.items():
                onnx, engine = Path(f"{key}.onnx"), Path(f"{key}.engine")
                (self._folder / onnx).write_bytes(piece_model(piece).SerializeToString())
                commands.append(command(program, piece, recipe.toolchain, onnx, engine))
            (self._folder / _PLAN).write_text(json.dumps(plan))
        script = powershell_script if sys.platform == "win32" else posix_script
        return script(self._folder, library_folder(program), commands)

    def is_finished(self) -> bool:
        return os.path.exists(self._folder / _FINISHED)

    def take_up(self, toolchain: Toolchain, progress: Progress) -> list[Spec]:
        """Workers compile and try each engine as they would one that they had built."""
        with self._store.writing():
            (self._folder / _FINISHED).unlink()  # so that a failure is not tried again and again
        try:
            path, arguments, choices, stored = json.loads((self._folder / _PLAN).read_bytes())
            in_torch, half_sums = map(tuple, choices)
            specs = list(map(Spec.from_json, stored))
        except (OSError, ValueError, LookupError, TypeError):
            raise BuildError("The script's plan is damaged. Press Show command again.") from None
        program = Trtexec(path, tuple(arguments), built=self._folder)
        decided = _Decided(
            self._store, toolchain, progress, program, in_torch=in_torch, half_sums=half_sums
        )
        with decided as shop:
            for spec in specs:
                shop.ensure(spec)
        shutil.rmtree(self._folder, ignore_errors=True)
        return specs
