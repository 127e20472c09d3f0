"""Parse the PTX of one Triton kernel."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any


class Unsupported(NotImplementedError):
    """The kernel uses something that the emulator does not model. It says nothing about the kernel."""


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str  # "ld" in "@%p1 ld.global.b32 {%r1}, [%rd1 + 4]"
    modifiers: list[str]
    operands: list[Any]  # a string; a list of them for {a, b}; (base, offset) for an address
    guard: str | None
    text: str
    source: str  # the Python line it came from

    def allow(self, known: Iterable[str]) -> None:
        if unknown := set(self.modifiers).difference(known):
            raise Unsupported(f"unknown modifiers {sorted(unknown)} in `{self.text}`")


@dataclasses.dataclass
class Program:
    parameters: list[tuple[str, int]]  # name, bytes
    instructions: list[Instruction]
    labels: dict[str, int]
    widths: dict[str, int]  # bytes per register


def _operand(text: str) -> Any:
    if text[0] == "{":
        return re.findall(r"[^\s,{}]+", text)
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return base, int(offset or "0", 0)
    return text.strip()


def parse(ptx: str) -> Program:
    header, body = ptx[ptx.index(".entry") :].split("{", 1)
    declared = re.findall(r"\.param \.[a-z](\d+) .*?(\w+_param_\d+)", header)
    program, source = Program([(name, int(bits) // 8) for bits, name in declared], [], {}, {}), "?"
    for line in re.split(r"^\$L__func_end|^\s*\.file|^\s*\.section", body, flags=re.M)[0].splitlines():
        code, _, comment = line.partition("//")
        if code.split()[:1] == [".loc"]:
            source = comment.strip()
            continue
        for text in (" ".join(part.lstrip("{} \t").split()) for part in code.split(";")):
            if label := re.fullmatch(r"([\w$]+):", text):
                program.labels[label[1]] = len(program.instructions)
            elif registers := re.fullmatch(r"\.reg ?\.(?:pred|[a-z]+(\d+)) (.*)", text):
                for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", registers[2]):
                    names = [f"{name}{index}" for index in range(int(count))] if count else [name]
                    program.widths |= dict.fromkeys(names, int(registers[1] or 8) // 8)
            elif text and not text.startswith(".pragma"):
                guard, opcode, rest = re.findall(r"^(?:@(\S+) )?(\S+)(.*)", text)[0]
                name, *modifiers = opcode.replace("shared::cta", "shared").split(".")
                operands = [_operand(found) for found in re.findall(r"\{.*?\}|\[.*?\]|[^,\s][^,]*", rest)]
                program.instructions.append(Instruction(name, modifiers, operands, guard or None, text, source))
    return program
