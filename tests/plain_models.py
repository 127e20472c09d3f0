"""What the modules should compute, on plain PyTorch."""

import torch

from attn_seq2seq.nn import AdditiveAttention, AttentionDecoder, DotAttention, GeneralAttention, LocationAttention
from machine import DEVICE

KINDS = ["dot", "general", "additive", "coverage", "location"]
HIDDEN, VOCABULARY = 8, 7


def make_attention(kind, backend="auto"):
    return {
        "none": lambda: None,
        "dot": lambda: DotAttention(HIDDEN, backend=backend),
        "general": lambda: GeneralAttention(HIDDEN, HIDDEN, backend=backend),
        "additive": lambda: AdditiveAttention(HIDDEN, HIDDEN, 6, backend=backend),
        "coverage": lambda: AdditiveAttention(HIDDEN, HIDDEN, 6, coverage=True, backend=backend),
        "location": lambda: LocationAttention(HIDDEN, HIDDEN, 6, filters=3, kernel_size=3, backend=backend),
    }[kind]()


def make_decoder(kind, backend="auto", device=DEVICE, **options):
    return AttentionDecoder(VOCABULARY, 4, HIDDEN, make_attention(kind, backend), backend=backend, **options).to(device)


def decoder_inputs(batch=2, source=5, steps=3, device=DEVICE):
    """(tokens, encoder outputs, hidden, lengths)"""
    lengths = torch.tensor([source, *range(2, batch + 1)]).clamp(max=source)
    made = (torch.randint(VOCABULARY, (batch, steps)), torch.randn(batch, source, HIDDEN), torch.randn(batch, HIDDEN))
    return tuple(tensor.to(device) for tensor in (*made, lengths))


def plain_attention(module, query, encoded, lengths, earlier):
    """`earlier` lists the weights of the earlier steps."""
    keys = encoded if module.key is None else module.key(encoded)
    if isinstance(module, (DotAttention, GeneralAttention)):
        scores = (keys * query[:, None]).sum(-1)
    else:
        earlier = [torch.zeros_like(encoded[..., 0]), *earlier]
        total = keys + module.query(query)[:, None]
        if isinstance(module, LocationAttention):
            total = total + module.feature(module.convolution(torch.stack((earlier[-1], sum(earlier)), 1)).mT)
        elif module.feature is not None:
            total = total + module.feature(sum(earlier)[..., None])
        scores = module.energy(total.tanh())[..., 0]
    padding = torch.arange(encoded.shape[1], device=encoded.device) >= lengths[:, None]
    weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
    return (weights[..., None] * encoded).sum(1), weights


def plain_decoder(decoder, tokens, encoded, hidden, lengths):
    context, output, log_probs, alignment = hidden, torch.zeros_like(hidden), [], []
    for token in tokens.T:
        embedded = decoder.embedding(token)
        hidden = decoder.cell(torch.cat((embedded, output), 1) if decoder.input_feeding else embedded, hidden)
        if decoder.attention is not None:
            context, weights = plain_attention(decoder.attention, hidden, encoded, lengths, alignment)
            alignment.append(weights)
        output = decoder.combine(torch.cat((context, hidden), 1)).tanh()
        log_probs.append(decoder.output(output).log_softmax(-1))
    return torch.stack(log_probs, 1), torch.stack(alignment, 1) if alignment else None


def textbook_loop(model, src, steps):
    encoded, state = model.encoder(src)
    encoded, log_probs = encoded.transpose(0, 1), []
    for _ in range(steps):
        weights = (torch.bmm(state.transpose(0, 1), encoded.mT) * model.scale).softmax(-1)
        output, state = model.decoder(torch.bmm(weights, encoded).transpose(0, 1), state)
        log_probs.append(model.linear(output[0]).log_softmax(-1))
    return torch.stack(log_probs)


def with_gradients(outputs, module, *inputs):
    """The outputs, and the gradients of a fixed loss on them. Every parameter must get one."""
    outputs = [output for output in outputs if output is not None]
    loss = sum(
        (output.float() * torch.arange(output.numel(), device=output.device).view(output.shape).cos()).sum()
        for output in outputs
    )
    return outputs, torch.autograd.grad(loss, [*module.parameters(), *inputs])


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-4)
