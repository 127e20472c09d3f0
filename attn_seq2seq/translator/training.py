"""A training run: starting or resuming it, showing its progress, and saving it."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import checkpoint
from .batches import Batches, Example, count_tokens
from .corpus import MAX_CHARACTERS, Pair, PathLike, hold_out, tidy
from .devices import find_device, join_processes, own_random_numbers, seed
from .settings import Settings
from .trainer import Trainer
from .translation import Translator
from .vocabulary import Vocabulary

HELD_OUT = "held_out.tsv"
SAVE_EVERY = 200
_MAX_VALIDATION_PAIRS = 2000  # so that a larger corpus does not slow the run
_STEPS_PER_DISPLAY = 10  # reading the loss stalls a GPU


def train(
    pairs: Sequence[Pair],
    out: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    backend: str = "auto",
    save_every: int = SAVE_EVERY,
    progress: bool = True,
    **settings: Any,
) -> Translator:
    """Train on `pairs`, saving to the folder `out`. Under torchrun, the processes share each batch.

    Args:
        resume: Go on from the checkpoint in `out`, with its settings, or start if there is none.
        overwrite: Replace the model in `out`.
        settings: Fields of `Settings`. When resuming, only `steps` may differ from the checkpoint's.
    """
    folder, pairs = Path(out), _tidy_pairs(pairs)
    if save_every < 1:
        raise ValueError(f"--save-every must be positive, got {save_every}")
    if resume and overwrite:
        raise ValueError("--resume and --overwrite exclude each other")
    resuming = resume and (folder / checkpoint.MANIFEST).exists()
    for name in (checkpoint.MANIFEST, HELD_OUT):
        if (folder / name).exists() and not (resuming or overwrite):
            raise ValueError(f"{folder} already holds {name}; pass --resume or --overwrite, or choose another --out")
    corpus = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()

    with join_processes(find_device(device)) as (device, leader), own_random_numbers(device):
        done, optimizer = 0, checkpoint.Tensors()
        if resuming:
            translator, done, optimizer = _resume(folder, corpus, settings, device, backend)
        chosen = translator.settings if resuming else Settings(**settings)
        training, held_out = hold_out(pairs, chosen.held_out)
        if not resuming:
            seed(chosen.seed, device)
            source = Vocabulary.build([source for source, _ in training], chosen.source_tokens, is_source=True)
            target = Vocabulary.build([target for _, target in training], chosen.target_tokens, is_source=False)
            translator = Translator(chosen, source, target, device, backend)
        examples = _encode(translator, training)
        if not resuming:
            translator._network.start_from_frequencies(target for _, target in examples)
        trainer = Trainer(translator._network, chosen)  # every process has read the folder once this returns
        trainer.restore_optimizer(optimizer)
        batches = Batches(examples, chosen.batch_size, chosen.seed)
        validation = _encode(translator, held_out[:: len(held_out) // _MAX_VALIDATION_PAIRS + 1])

        def save(step: int) -> None:
            weights = translator._network.state_dict()
            if not all(tensor.isfinite().all() for tensor in weights.values()):
                raise ValueError(
                    f"training diverged by step {step}; the last checkpoint is kept. Lower --learning-rate"
                )
            description = {"step": step, "corpus_sha256": corpus, **translator._describe()}
            checkpoint.save(folder, description, {"weights": weights, "optimizer": trainer.optimizer_tensors()})

        if leader:
            save(done)  # at once, so that a folder that cannot be written costs no training
            lines = "".join("\t".join(" ".join(side.split()) for side in pair) + "\n" for pair in held_out)
            checkpoint.write_atomically(folder / HELD_OUT, lines.encode())
        with tqdm(total=chosen.steps, initial=done, unit="step", disable=not (progress and leader)) as bar:
            for step in _steps(trainer, batches, range(done, chosen.steps), bar):
                if leader and (step % save_every == 0 or step == chosen.steps):
                    save(step)
                    if validation and progress:
                        bar.write(f"step {step}: held-out loss {trainer.validate(validation):.3f}", file=sys.stderr)
    return translator


def _steps(trainer: Trainer, batches: Batches, steps: range, bar: Any) -> Iterator[int]:
    """Run the steps, yielding how many are done after each."""
    losses, tokens, began = [], 0, time.perf_counter()
    for step in steps:
        losses.append(trainer.step(step, batches[step]))
        tokens += count_tokens(batches[step])
        if len(losses) == _STEPS_PER_DISPLAY or step == steps[-1]:
            loss, speed = torch.stack(losses).mean().item(), tokens / (time.perf_counter() - began)
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update(len(losses))
            losses.clear()
        yield step + 1


def _tidy_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    if isinstance(pairs, (str, os.PathLike)) or not pairs:
        raise ValueError("pairs must be a list of (source, target) with at least one; read_pairs(path) gives that")
    tidied = []
    for number, pair in enumerate(pairs, 1):
        source, target = map(tidy, pair)
        if not source or not target:
            raise ValueError(f"pair {number} has a side that is empty or over {MAX_CHARACTERS} characters")
        tidied.append((source, target))
    return tidied


def _encode(translator: Translator, pairs: list[Pair]) -> list[Example]:
    return [(translator._source.encode(source), translator._target.encode(target)) for source, target in pairs]


def _resume(
    folder: Path, corpus: str, settings: dict[str, Any], device: torch.device, backend: str
) -> tuple[Translator, int, checkpoint.Tensors]:
    translator, manifest = Translator.load(folder, device=device, backend=backend), checkpoint.read_manifest(folder)
    saved, done = asdict(translator.settings), manifest.get("step")
    if not isinstance(done, int) or done < 0:
        raise checkpoint.damaged(folder / checkpoint.MANIFEST, "it has no step count")
    if manifest.get("corpus_sha256") != corpus:
        raise ValueError(f"{folder} was trained on other pairs; --resume needs the same ones")
    translator.settings = replace(translator.settings, **settings)
    for name, value in settings.items():
        if name != "steps" and value != saved[name]:
            raise ValueError(f"{folder} was trained with --{name.replace('_', '-')} {saved[name]}, not {value}")
    if translator.settings.steps < done:
        raise ValueError(f"{folder} has had {done} steps already, more than --steps {translator.settings.steps}")
    return translator, done, checkpoint.read_tensors(folder, manifest, "optimizer")
