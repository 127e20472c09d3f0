"""torch.compile, torch.func, export, ONNX, DistributedDataParallel and CUDA graphs."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounterWithBackend

from attn_seq2seq import Additive, AttentionEncoderDecoder, AttentionMemory, FusedAttention, attend
from attn_seq2seq.nn import LinearStep, LSTMStep
from attn_seq2seq_kernels.interface import Options, Source, Step
from machine import DEVICE, running_kernels, slow
from oracle import SCORE_CASES, SCORES, OracleMemory, assert_as_reference, one_step, ours, tensors
from plain_models import KINDS, assert_same, decoder_inputs, make_decoder, plain_decoder, textbook_loop, with_gradients

OPS = torch.ops.attn_seq2seq
every_score = pytest.mark.parametrize("score", SCORE_CASES)


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def our_ops(counter):
    targets = {str(node.target) for graph in counter.graphs for node in graph.graph.nodes}
    return {name for name in ("attend", "gru_gates") if f"attn_seq2seq.{name}.default" in targets}


@every_score
def test_compile_with_dynamic_sizes_and_keys_as_values(backend, score, counter):
    activation = SCORES[score][0]

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def compiled(query, keys, vector, bias, weight, features, lengths):
        options = (
            {"score": Additive(vector, bias=bias, feature_weight=weight, activation=activation)} if activation else {}
        )
        return attend(query, keys, keys, lengths=lengths, features=features, scale=0.5, backend=backend, **options)

    for batch, source in ((2, 5), (4, 7)):
        lengths = torch.arange(batch, device=DEVICE) + 2

        def program(_, t, lengths=lengths):
            return compiled(t.query, t.keys, t.vector, t.bias, t.feature_weight, t.features, lengths)

        inputs = tensors(score, batch, source)
        assert_as_reference(one_step(lengths=lengths, scale=0.5), inputs, backend, ours_program=program)
    assert counter.frame_count == 1
    assert our_ops(counter) == (set() if backend == "eager" else {"attend"})


def test_compile_a_step_on_a_memory_made_outside(backend, counter):
    def program(make, t, wrap=lambda step: step):
        memory = t.memory(make, lengths=[5, 2, 3]).select(slice(2))
        step = wrap(lambda memory, query: memory.attend(query, need_weights=False)[0])
        return [step(memory, step(memory, t.query[:2]) * 0.3), *memory.attend(t.query[1:])]

    def compiled(make, t):
        return program(make, t, torch.compile(backend=counter, fullgraph=True))

    assert_as_reference(program, tensors(batch=3), backend, ours_program=compiled)
    assert counter.frame_count >= 1


def test_compile_a_loop_that_selects(backend, counter):
    def loop(memory, query):
        return *memory.select(slice(1)).attend(query[:1]), *memory.select(query[:, 0].argsort()).attend(query)

    compiled = torch.compile(
        lambda keys, query: loop(AttentionMemory(keys, backend=backend), query), backend=counter, fullgraph=True
    )
    assert_as_reference(
        lambda make, t: loop(make(t.keys), t.query),
        tensors(),
        backend,
        ours_program=lambda _, t: compiled(t.keys, t.query),
    )


@pytest.mark.parametrize("passed_twice", [False, True])
def test_compile_the_autograd_function(backend, passed_twice, counter):
    @torch.compile(backend=counter, fullgraph=not passed_twice)  # newer torch breaks the graph at a repeated tensor
    def compiled(query, keys, lengths):
        return FusedAttention.apply(query, keys, keys if passed_twice else None, lengths, None, 1.0, backend)

    lengths = torch.tensor([5, 2], device=DEVICE)
    assert_as_reference(
        one_step(lengths=lengths), tensors(), backend, ours_program=lambda _, t: compiled(t.query, t.keys, lengths)
    )


@pytest.mark.parametrize("kind", [slow("general"), "location", slow("none")])
def test_compile_the_decoder(backend, kind, counter):
    decoder = make_decoder(kind, backend)
    compiled = torch.compile(decoder, backend=counter, fullgraph=True, dynamic=True)
    compiles = set()
    for batch, source in ((5, 9), (10, 11)):
        *inputs, lengths = decoder_inputs(batch, source, steps=2)
        got = with_gradients(compiled(*inputs, lengths=lengths), decoder)
        assert_same(got, with_gradients(plain_decoder(decoder, *inputs, lengths), decoder))
        compiles.add(counter.frame_count)
    assert len(compiles) == 1
    assert our_ops(counter) == (
        set() if backend == "eager" else {"gru_gates"} | ({"attend"} if kind != "none" else set())
    )


@pytest.mark.kernels
def test_inductor_with_the_kernels_in_the_graph():
    torch.compiler.reset()

    @torch.compile(fullgraph=True)
    def compiled(query, keys):
        memory = AttentionMemory(keys, backend="triton")
        return memory.attend(memory.attend(query)[0] * 0.25)

    def program(make, t):
        return make(t.keys).attend(make(t.keys).attend(t.query)[0] * 0.25)

    with running_kernels():
        assert_as_reference(program, tensors(), "triton", ours_program=lambda _, t: compiled(t.query, t.keys))


@pytest.mark.kernels
@every_score
def test_opcheck(score):
    t = tensors(score, batch=1, source=3, queries=2).leaves()
    source = Source(t.keys, None, t.vector, t.feature_weight, t.bias, torch.tensor([2], device=DEVICE))
    settings = ("triton", *Options(t.activation or "dot", 0.5, torch.float32, torch.float32))
    with running_kernels():
        torch.library.opcheck(OPS.attend, (*settings, *source, *Step(t.query, t.features), None))
        source, step = (
            [None if tensor is None else tensor.detach() for tensor in record]
            for record in (source, Step(t.query, t.features))
        )
        context, weights, saved = OPS.attend(*settings, *source, *step, None)
        arguments = (*settings, *source, *step, saved, context, weights, t.features is not None)
        torch.library.opcheck(OPS.attend_backward, arguments)
        if t.vector is not None:
            torch.library.opcheck(OPS.additive_gradients, (*settings, *source, OPS.attend_backward(*arguments)[2]))


@pytest.mark.kernels
def test_opcheck_of_the_gru():
    *gates, hidden = [torch.randn(2, width, device=DEVICE, requires_grad=True) for width in (9, 9, 3)]
    with running_kernels():
        torch.library.opcheck(OPS.gru_gates, ("triton", *gates, [hidden], *[None] * 6))
        *gates, hidden = [tensor.detach() for tensor in (*gates, hidden)]
        torch.library.opcheck(OPS.gru_gates_backward, ("triton", *gates, [hidden], [hidden]))


@every_score
def test_vmap_of_grad(backend, score):
    t = tensors(score).leaves()

    def per_sample(make):
        def loss(keys, query):
            memory = make(keys, score=t.score(), lengths=[5, 2])
            return memory.attend(query, features=t.features)[0].square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(t.keys, torch.stack((t.query, -t.query)))

    assert_same(per_sample(ours(backend)), per_sample(OracleMemory))


class _HalvesAndCells(nn.Module):
    """Two steps of everything that takes heads or halves, or steps a layer."""

    def __init__(self, make, linear, lstm):
        super().__init__()
        self.makers = make, linear, lstm
        self.cell, self.project = nn.LSTMCell(8, 8), nn.Linear(8, 8)
        self.vector, self.bias = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(2))

    def forward(self, encoded, lengths):
        make, linear, lstm = self.makers
        keys, score = encoded.unflatten(2, (2, 4)).transpose(1, 2), Additive(self.vector, bias=self.bias)
        memory, project, cell = make(keys, score=score, lengths=lengths), linear(self.project), lstm(self.cell)
        state = (encoded[:, 0], encoded[:, 1])
        for _ in range(2):
            query = project(state[0]).unflatten(1, (2, 4))
            context = memory.weighted_sum(memory.scores(query).sigmoid()) + memory.attend(query)[0]
            state = cell(context.flatten(1), state)
        return state


def _halves_and_cells(backend, device=DEVICE):
    """(ours, the plain one on the same parameters, inputs)"""

    def make(keys, score, lengths):
        return AttentionMemory(keys, score=score, lengths=lengths, backend=backend)

    model = _HalvesAndCells(make, LinearStep, lambda cell: LSTMStep(cell, backend=backend)).to(device)
    plain = copy.copy(model)
    plain.makers = OracleMemory, lambda layer: layer, lambda cell: cell
    return (
        model,
        plain,
        (torch.randn(3, 5, 8, device=device, requires_grad=True), torch.tensor([5, 2, 3], device=device)),
    )


def test_compile_the_halves_heads_and_layers(backend, counter):
    model, plain, inputs = _halves_and_cells(backend)
    got = with_gradients(torch.compile(model, backend=counter, fullgraph=True, dynamic=True)(*inputs), model, inputs[0])
    assert_same(got, with_gradients(plain(*inputs), model, inputs[0]))
    assert our_ops(counter) == (set() if backend == "eager" else {"attend"})


def test_func_and_export_of_the_halves_heads_and_layers():
    model, plain, (encoded, lengths) = _halves_and_cells("auto", "cpu")
    got, wanted = (torch.func.jacrev(each)(encoded, lengths) for each in (model, plain))
    assert_same(got, wanted)
    sizes = ({0: torch.export.Dim("batch", min=2)}, {0: torch.export.Dim.AUTO})
    exported = torch.export.export(model, (encoded.detach(), lengths), dynamic_shapes=sizes).module()
    assert_same(exported(encoded[:2].detach(), lengths[:2]), plain(encoded[:2], lengths[:2]))


def test_autocast_of_the_halves_heads_and_layers(backend):
    model, plain, inputs = _halves_and_cells(backend)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        state = model(*inputs)
    assert [part.dtype for part in state] == [torch.bfloat16] * 2
    wanted = with_gradients(plain(*inputs), model)
    torch.testing.assert_close(with_gradients(state, model), wanted, atol=0.05, rtol=0.05, check_dtype=False)


def test_vmap_of_the_autograd_function(backend):
    t = tensors(queries=3).leaves()
    got = torch.func.vmap(lambda query: FusedAttention.apply(query, t.keys, backend=backend), 1, 1)(t.query)
    assert_same(got, OracleMemory(t.keys).attend(t.query))


@pytest.mark.parametrize("kind", ["general", "location"])
def test_per_sample_gradients_of_the_decoder(backend, kind):
    decoder, inputs = make_decoder(kind, backend), decoder_inputs()

    def loss(parameters, *sample):
        *arguments, lengths = (tensor[None] for tensor in sample)
        return torch.func.functional_call(decoder, parameters, tuple(arguments), {"lengths": lengths})[0][..., 0].sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0, 0))(dict(decoder.named_parameters()), *inputs)
    wanted = torch.autograd.grad(plain_decoder(decoder, *inputs)[0][1, :, 0].sum(), list(decoder.parameters()))
    assert_same([grad[1] for grad in got.values()], list(wanted))


def _export(kind):
    decoder = make_decoder(kind, device="cpu").eval()
    *inputs, lengths = decoder_inputs(steps=2, device="cpu")
    batch, source = torch.export.Dim("batch"), torch.export.Dim("source")
    sizes = {
        "tokens": {0: batch},
        "encoder_outputs": {0: batch, 1: source},
        "hidden": {0: batch},
        "lengths": {0: batch},
    }
    return decoder, torch.export.export(decoder, tuple(inputs), {"lengths": lengths}, dynamic_shapes=sizes)


@pytest.mark.parametrize("kind", [kind if kind in ("dot", "location") else slow(kind) for kind in KINDS])
def test_export_and_onnx_run_at_other_sizes(kind, monkeypatch):
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", "triton")  # an exported graph holds plain ops, whatever the backend
    decoder, program = _export(kind)
    *inputs, lengths = decoder_inputs(batch=3, source=9, steps=2, device="cpu")
    wanted = plain_decoder(decoder, *inputs, lengths)
    assert_same(program.module()(*inputs, lengths=lengths), wanted)
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), [*inputs, lengths], strict=True)}
    assert_same(tuple(map(torch.from_numpy, session.run(None, feed))), wanted)


class _BiasedEnergy(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(8, 1)

    def forward(self, _tokens, encoded, hidden, lengths):
        score = Additive(self.energy.weight, bias=self.energy.bias)
        return AttentionMemory(encoded, score=score, lengths=lengths).attend(hidden)


def _train_as_one_of_two(rank, store):
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    for module in [*(make_decoder(kind, device="cpu") for kind in [*KINDS, "none"]), _BiasedEnergy()]:
        alone, replica = copy.deepcopy(module), nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # a parameter without a gradient stops the second iteration
            batch = decoder_inputs(steps=1, device="cpu")
            *share, lengths = (tensor[rank : rank + 1] for tensor in batch)
            replica(*share, lengths=lengths)[0].square().mean().backward()
            alone(*batch[:3], lengths=batch[3])[0].square().mean().backward()
        assert all(parameter.grad is not None for parameter in module.parameters())
        assert_same([p.grad for p in module.parameters()], [p.grad for p in alone.parameters()])
    distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(_train_as_one_of_two, (str(tmp_path / "store"),), nprocs=2)


@pytest.mark.gpu
def test_make_graphed_callables_captures_a_whole_loop():
    class ThreeSteps(AttentionEncoderDecoder):
        def forward(self, src):
            return super().forward(src, 3)

    model = ThreeSteps(5, 16, 11, backend="triton").cuda()
    original = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(4, 2, 5, device="cuda"),))
    for _ in range(2):
        src = torch.randn(4, 2, 5, device="cuda")
        assert_same(with_gradients([graphed(src)], model), with_gradients([textbook_loop(original, src, 3)], original))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_of_forward_and_backward(kind):
    decoder, static = make_decoder(kind, "triton"), decoder_inputs()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(decoder(*static[:3], lengths=static[3]), decoder)
    with torch.cuda.graph(graph, stream=stream):
        got = with_gradients(decoder(*static[:3], lengths=static[3]), decoder)
    static[1].normal_()
    static[3].fill_(3)
    graph.replay()
    assert_same(got, with_gradients(plain_decoder(decoder, *static), decoder))


def test_host_lengths_are_refused_during_capture(monkeypatch):
    from attn_seq2seq.ops.attention import arguments

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match="lengths is on the host, which a CUDA graph cannot replay"):
        arguments.lengths([2, 1], 2, 3, torch.device("cuda", 0))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_score
def test_tensors_on_a_gpu_that_is_not_the_current_one(score):
    def elsewhere(make, t):
        moved = type(t)(**vars(t) | {name: tensor.to("cuda:1") for name, tensor in t.floats().items()})
        return [output.to(DEVICE) for output in one_step()(make, moved)]

    assert_as_reference(one_step(), tensors(score), "triton", ours_program=elsewhere)
