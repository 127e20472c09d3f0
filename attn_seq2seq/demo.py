"""The demo's work: teach the textbook model a toy language, and time the attention loop."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .nn import AttentionEncoderDecoder
from .ops.memory import AttentionMemory

__all__: list[str] = []

_NOUNS = {"Tom": "汤姆", "Jerry": "杰瑞", "Mary": "玛丽", "John": "约翰", "Anna": "安娜", "David": "大卫"}
_VERBS = {"chases": "追逐", "sees": "看见", "likes": "喜欢", "helps": "帮助", "knows": "认识"}
_DICTIONARY = _NOUNS | _VERBS
SENTENCE = ("Tom", "chases", "Jerry")
CORPUS = [words for words in itertools.product(_NOUNS, _VERBS, _NOUNS) if words != SENTENCE]
TRANSLATION_SHAPE = (64, 50, 512, 30)


def _numbers(sentences: Sequence[Sequence[str]], device: torch.device) -> Tensor:
    """(3,B). A word and its translation have the same number."""
    words = list(_DICTIONARY)
    return torch.tensor([[words.index(word) for word in sentence] for sentence in sentences], device=device).T


def _one_hot(numbers: Tensor) -> Tensor:
    return nn.functional.one_hot(numbers, len(_DICTIONARY)).float()


def new_model(device: torch.device, backend: str = "auto") -> AttentionEncoderDecoder:
    torch.manual_seed(0)
    return AttentionEncoderDecoder(len(_DICTIONARY), 64, len(_DICTIONARY), backend=backend).to(device)


def train(model: AttentionEncoderDecoder, steps: int, batch_size: int = 32) -> Iterator[float]:
    """Yields each step's loss."""
    numbers = _numbers(CORPUS, model.linear.weight.device)
    optimizer, order = torch.optim.Adam(model.parameters(), lr=0.01), torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = numbers[:, torch.randperm(len(CORPUS), generator=order)[:batch_size]]
        loss = nn.functional.nll_loss(model(_one_hot(batch), len(batch)).flatten(0, 1), batch.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@torch.no_grad()
def translate(model: AttentionEncoderDecoder, sentence: Sequence[str]) -> list[tuple[str, list[float]]]:
    """Each output word, with its weights over the source."""
    source = _one_hot(_numbers([sentence], model.linear.weight.device))
    log_probs, alignment = model._decode(source, len(sentence), None, need_weights=True)
    words = [list(_DICTIONARY.values())[number] for number in log_probs[:, 0].argmax(-1).tolist()]
    return [(word, weights[0].tolist()) for word, weights in zip(words, alignment, strict=True) if weights is not None]


def time_loops(device: torch.device) -> tuple[float, float]:
    """Median seconds for (ours, eager PyTorch): a decoder's attention steps, forward plus backward."""
    batch, source_length, width, steps = TRANSLATION_SHAPE
    keys = torch.randn(batch, source_length, width, device=device, requires_grad=True)
    queries = [(torch.randn(batch, width, device=device) * width**-0.5).requires_grad_() for _ in range(steps)]
    upstream = [torch.randn(batch, width, device=device) for _ in range(steps)]
    lengths = torch.randint(source_length // 2, source_length + 1, (batch,), device=device)

    def ours() -> list[Tensor]:
        memory = AttentionMemory(keys, lengths=lengths)
        return [memory.attend(query)[0] for query in queries]

    def eager() -> list[Tensor]:
        padding = torch.arange(source_length, device=device) >= lengths[:, None, None]
        scores = (torch.bmm(query[:, None], keys.mT).masked_fill(padding, -torch.inf) for query in queries)
        return [torch.bmm(score.softmax(-1), keys).squeeze(1) for score in scores]

    def seconds(loop: Callable[[], list[Tensor]]) -> float:
        began = time.perf_counter()
        torch.autograd.grad(loop(), [keys, *queries], upstream)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    rounds = [(seconds(ours), seconds(eager)) for _ in range(7)][2:]  # the first two warm up
    return statistics.median(pair[0] for pair in rounds), statistics.median(pair[1] for pair in rounds)
