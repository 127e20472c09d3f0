"""Hold and print what `autotune` found."""

import collections
import copy
import dataclasses
import json
import textwrap

import torch

from .race import WORTHWHILE, Trial
from .runner import Arguments

_WIDTH = 100  # columns of the printed report


@dataclasses.dataclass(repr=False)
class TuningReport:
    """`autotune` returns this, which prints as a table. It holds no tensor and no module."""

    conditions: str
    untouched: Trial
    trials: list[Trial]
    winner: Trial | None
    left_out: list[Arguments]
    passed_over: dict[str, str]  # the reason, by the name of the module or method
    not_put_back: dict[str, str]  # the reason, by the attribute's path
    is_for_a_list: bool
    notes: list[str]

    @property
    def arguments(self) -> Arguments | None:
        """Return the keywords that make `accelerate` do the same to a fresh copy, or None if no setting won."""
        return None if self.winner is None else copy.deepcopy(self.winner.arguments)

    @property
    def speed_up(self) -> float:
        """Return the winner's speed-up over the untouched model, or 1.0 if no setting won."""
        return 1.0 if self.winner is None else self.winner.speed_up(self.untouched)

    def __repr__(self) -> str:
        rejected = [f"{line(trial.arguments)}: {trial.rejection}" for trial in self.trials if trial.rejection]
        notes = dict.fromkeys([*(trial.note for trial in self.trials if trial.note), *self.notes])
        sections = [
            [self.conditions],
            self._table(),
            self._conclusion(),
            _listed("Rejected:", rejected),
            _listed("Left out for lack of time:", list(map(line, self.left_out))),
            _listed("Passed over:", _by_reason(self.passed_over)),
            _listed("Not put back, so the runs may have changed:", _by_reason(self.not_put_back)),
            [textwrap.fill(note, _WIDTH) for note in notes],
        ]
        return "\n\n".join("\n".join(section) for section in sections if section)

    def _table(self) -> list[str]:
        rows = [("setting", "time", "speed-up", "peak memory", "largest error")]
        rows += map(self._row, [self.untouched, *self.trials])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]

    def _row(self, trial: Trial) -> tuple[str, str, str, str, str]:
        setting = ("* " if trial is self.winner else "  ") + label(trial.arguments)
        error = "-" if trial.largest_error is None else f"{trial.largest_error:.0e}".replace("0e+00", "0")
        if trial.rejection is not None:
            return setting, "rejected", "-", "-", error
        speed_up = trial.speed_up(self.untouched)
        # Its own median, if it ran in every round. Otherwise this allows for how the machine's pace changed later.
        seconds = self.untouched.seconds / speed_up
        return setting, _time(seconds), f"{speed_up:.2f}x", _memory(trial.peak_bytes), error

    def _conclusion(self) -> list[str]:
        if self.winner is not None:
            return [
                f"Applied: {self.speed_up:.2f}x as fast, with the same results. For this device and dtype, paste:",
                "    " + line(self.winner.arguments) + ("  # model: the same list" if self.is_for_a_list else ""),
                *self._too_noisy(faster_than=self.speed_up * WORTHWHILE**2),
            ]
        noisy = self._too_noisy(faster_than=WORTHWHILE)
        if noisy:
            cause = "The timing was too noisy to show a gain"
        elif any(trial.rejection is None for trial in self.trials):
            cause = f"No setting that passed the check was {WORTHWHILE - 1:.0%} faster"
        elif self.trials:
            cause = "Every setting that was tried was rejected"
        elif self.left_out:
            cause = "There was no time to try a setting"
        else:
            cause = "The run has no recurrent layer, and calls no layer or attention in a loop"
        return [f"{cause}, so nothing was changed: the model is untouched.", *noisy]

    def _too_noisy(self, faster_than: float) -> list[str]:
        """Describe the fastest setting's spread, if the table shows it as this fast and yet it was not applied."""
        passed = [trial for trial in self.trials if trial.rejection is None]
        fastest = max(passed, key=lambda trial: trial.speed_up(self.untouched), default=None)
        if fastest is None or fastest.speed_up(self.untouched) < faster_than:
            return []
        rounds = fastest.speed_ups(self.untouched)
        text = (
            f"{label(fastest.arguments)} measured {fastest.speed_up(self.untouched):.2f}x, but its timing had a spread "
            f"from {min(rounds):.2f}x to {max(rounds):.2f}x over {len(rounds)} rounds. The machine may be busy."
        )
        return [textwrap.fill(text, _WIDTH)]


def line(arguments: Arguments | None) -> str:
    """Return the call of `accelerate` that applies the setting."""
    return f"accelerate({', '.join(['model', *_keywords(arguments or {})])})"


def label(arguments: Arguments | None) -> str:
    """Return the setting's name in the table."""
    if arguments is None:
        return "untouched"
    return ", ".join(_keywords(arguments)) or "accelerate's defaults"


def describe_conditions(device: torch.device, precision: str, has_gradients: bool) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        name = f"CPU, {torch.cpu.get_capabilities()['cpu_name']}, {threads} {'thread' if threads == 1 else 'threads'}"
    elif device.type == "cuda":
        name = f"{device}, {torch.cuda.get_device_name(device)}"
    else:
        name = str(device)
    return f"Device: {name}; {precision}; {'forward and backward' if has_gradients else 'forward only'}"


def _by_reason(reasons: dict[str, str]) -> list[str]:
    groups = collections.defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name or "the model itself")
    return [f"{', '.join(names)}: {reason}" for reason, names in groups.items()]


def _time(seconds: float) -> str:
    """Format the time in milliseconds, to three digits or more."""
    decimals = 0 if seconds >= 0.1 else 2 if seconds >= 1e-3 else 4
    return f"{seconds * 1e3:.{decimals}f} ms"


def _memory(size: int | None) -> str:
    if size is None:
        return "-"
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def _keywords(arguments: Arguments) -> list[str]:
    return [f"{key}={_literal(value)}" for key, value in arguments.items()]


def _literal(value: object) -> str:
    return str(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def _listed(heading: str, items: list[str]) -> list[str]:
    return [heading, *(wrap(f"  {item}") for item in items)] if items else []


def wrap(text: str) -> str:
    """Wrap one line between its words only, so that a file's path stays whole."""
    return textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
