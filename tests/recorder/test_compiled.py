"""Inside `torch.compile`: the rows of an eager run, from the same kernels as an unrecorded run's.

Inductor compiles each kernel with a C++ compiler, so the models are few and the tests share them.
"""

import contextlib
import functools
import gc
import uuid
import weakref

import polars as pl
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import traintape
from harness import Trace, alarms, batches, fit, record_and_compare
from traintape._compiled import inductor, taps

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="older versions do not show the inside of a graph")

KINDS = ("input", "output", "grad_output", "operand", "criterion")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def rows_of(trace, step=0):
    rows = (row for kind in KINDS for row in trace.exact(kind, step=step))
    return {(row["kind"], row["name"], row["call"], row["index"], row["phase"]): row for row in rows}


def shapes_of(trace):
    described = trace.of("tensor").select("name", "role", "call", "index", "step").rows()
    return dict(zip(described, (detail["shape"] for detail in trace.details("tensor")), strict=True))


def reasons(trace):
    return [detail["reason"] for detail in trace.details("run", "unseen")]


def compiled_like_eager(path, train, layers, tolerance=1e-4, **options):
    """Runs `train(record, is_compiled)` three times: compiled with and without recording, and eagerly."""
    graphs = []

    def counted(record):
        torch.compiler.reset()
        counters.clear()
        result = train(record, True)
        graphs.append((counters["stats"]["unique_graphs"], counters["graph_break"].total()))
        return result

    trace = record_and_compare(path, counted, **options)
    (bare_graphs, bare_breaks), (recorded_graphs, recorded_breaks) = graphs
    assert recorded_graphs == bare_graphs > 0 and recorded_breaks <= bare_breaks
    assert len(reasons(trace)) == 1, "more than the other kinds of module is left out"
    torch.manual_seed(0)
    train(functools.partial(traintape.record, path=path.with_name("eager.parquet"), strict=True, **options), False)
    eager = Trace(path.with_name("eager.parquet"))
    rows, expected = rows_of(trace), rows_of(eager)
    is_due = lambda kind, name: kind in ("operand", "criterion") or (kind != "input" and name in layers)  # noqa: E731
    assert {key for key in expected if is_due(*key[:2])} <= rows.keys() <= expected.keys()
    assert layers <= trace.names("grad_output")
    for key, row in rows.items():
        columns = ["value"] if key[0] == "criterion" else ["numel", "l2"]
        assert [row[own] for own in columns] == pytest.approx([expected[key][own] for own in columns], tolerance), key
    assert shapes_of(trace).items() <= shapes_of(eager).items()
    return trace


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 31), nn.Linear(31, 64, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Classifier(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.blocks, self.head, self.reentrant = nn.ModuleList([Block(), Block()]), nn.Linear(64, 10), reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        is_checkpointed = self.reentrant is not None
        x = checkpoint(self.blocks[1], x, use_reentrant=self.reentrant) if is_checkpointed else self.blocks[1](x)
        return self.head(self.blocks[0](x))


LAYERS = {"blocks.0.up", "blocks.0.down", "blocks.1.up", "blocks.1.down", "head"}


def in_place(model, **options):
    model.compile(**options)
    return model


def by_region(model):
    for block in model.blocks:
        block.compile(fullgraph=True)
    return model


def classify(compile_model, steps=3, **model_options):
    def train(record, is_compiled):
        model = Classifier(**model_options)
        optimizer = torch.optim.Adam(model.parameters())
        with record(model, optimizer):
            fit(compile_model(model) if is_compiled else model, optimizer, batches(steps))
        return model

    return train


@pytest.mark.parametrize(
    ("compile_model", "reentrant"),
    [
        (functools.partial(torch.compile, fullgraph=True), None),
        (in_place, None),
        (by_region, False),
        (by_region, True),
    ],
)
def test_each_call_of_a_layer_has_its_eager_rows(path, compile_model, reentrant):
    trace = compiled_like_eager(path, classify(compile_model, reentrant=reentrant), LAYERS)
    assert trace.names("units") == Trace(path.with_name("eager.parquet")).names("units") != set()


def test_a_compiled_ddp_model_is_one_call_and_its_buckets_are_one_graph(path, monkeypatch):
    def compile_model(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model))

    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 4000)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        trace = compiled_like_eager(path, classify(compile_model), LAYERS)
    finally:
        torch.distributed.destroy_process_group()
    backwards = trace.of("grad_output", step=0).select("name", "call").rows()
    assert backwards == trace.of("output", step=0).select("name", "call").rows()[::-1]


def test_a_block_that_is_compiled_in_place_has_rows_of_its_own(path):
    compiled_like_eager(path, classify(by_region), {*LAYERS, "blocks.0", "blocks.1"})


def test_a_whole_step_that_is_compiled_with_graph_breaks(path):
    def train(record, is_compiled):
        model = Classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(images, labels):
            optimizer.zero_grad()
            logits = model(images)
            torch._dynamo.graph_break()
            F.cross_entropy(logits, labels).backward()
            optimizer.step()

        step = torch.compile(step) if is_compiled else step
        with record(model, optimizer):
            for batch in batches(2):
                step(*batch)
        return model

    trace = compiled_like_eager(path, train, LAYERS)
    assert trace.values("loss") == pytest.approx(Trace(path.with_name("eager.parquet")).values("loss"))


def test_padded_products_and_a_bias_that_is_added_later_are_undone(path, monkeypatch):
    """Inductor does both on a GPU only, so it is told that the CPU is one."""
    from torch._inductor.fx_passes import pad_mm, post_grad

    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    monkeypatch.setattr(post_grad, "is_gpu", lambda _: True)
    seen = []
    monkeypatch.setattr(taps, "product", lambda *given, tap=taps.product: (seen.append(given), tap(*given)))
    compiled_like_eager(path, classify(functools.partial(torch.compile, options={"force_shape_pad": True})), LAYERS)
    columns_and_addends = {(result.shape[1], has_addend) for *_, result, has_addend in seen}
    assert (32, False) in columns_and_addends


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), nn.MultiheadAttention(16, 2, dropout=0.0, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.register_buffer("factor", torch.ones(()))

    def forward(self, x):
        x = x + self.attention(normed := self.norm(x), normed, normed, need_weights=False)[0]
        return x + self.mlp[1](self.mlp[0](x) * self.factor)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.blocks = nn.ModuleList([Attending(), Attending()])
        self.embed.weight = self.head.weight

    def forward(self, ids):
        x = self.blocks[0](self.embed(ids.long()))
        logits = self.head(checkpoint(self.blocks[1], x, use_reentrant=False)).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten().long(), ignore_index=0)


def test_a_transformers_step_under_autocast_with_changing_lengths_and_a_nan(path):
    def train(record, is_compiled):
        model = LanguageModel()
        optimizer = torch.optim.Adam(model.parameters())

        def loss_of(ids):
            with torch.autocast("cpu", torch.bfloat16):
                return model(ids) / 4

        step = torch.compile(loss_of, fullgraph=True) if is_compiled else loss_of
        with record(model, optimizer):
            for length in (9, 11, 13, 12):
                model.blocks[1].factor.fill_(torch.nan if length == 12 else 1)
                torch._dynamo.mark_dynamic(ids := torch.randint(50, (8, length), dtype=torch.uint8), 1)
                optimizer.zero_grad()
                step(ids).backward()
                optimizer.step()
        return model

    layers = {f"blocks.{at}.{name}" for at in (0, 1) for name in ("attention", "mlp.0", "mlp.1")} | {"head"}
    trace = compiled_like_eager(path, train, layers, tolerance=0.03)
    assert trace.details("criterion")[0] == {"reduction": "mean", "ignore_index": 0}
    assert len(trace.of("batch", "inputs", phase="train")) == len(trace.of("batch", "targets")) == 4
    cause = alarms(path)[0]
    assert (cause["rule"], cause["first_step"]) == ("non-finite", 3)
    assert "blocks.1.mlp.1" in cause["message"].splitlines()[0] and "blocks.0" not in cause["message"].splitlines()[0]
    # Only the embedding shows that these bytes are tokens, which an exact extreme would name.
    extremes = trace.rows.filter(pl.col("kind").is_in(["input", "output"]), pl.col("step") < 3)["max"]
    assert all(number == float(f"{number:.1e}") for number in extremes)


def test_convolutions_and_a_loss_that_is_one_term_of_a_sum(path):
    images = torch.randn(3, 4, 1, 6, 6, generator=torch.Generator().manual_seed(1))

    def train(record, is_compiled):
        layers = nn.Conv2d(1, 4, 3), nn.ConvTranspose2d(4, 1, 3)
        model = nn.Sequential(nn.BatchNorm2d(1), layers[0], nn.utils.parametrizations.weight_norm(layers[1]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_of(x):
            return F.mse_loss(model(x).tanh(), x) + model[1].bias.sum()

        step = torch.compile(loss_of, fullgraph=True) if is_compiled else loss_of
        with record(model, optimizer):
            for x in images:
                optimizer.zero_grad()
                step(x).backward()
                optimizer.step()
        return model

    trace = compiled_like_eager(path, train, {"1", "2"})
    # With four samples in a batch, these would give the data away.
    for rows in (trace.of("input", "1"), trace.of("operand", index=1)):
        assert len(rows) == 3 and all(number == float(f"{number:.1e}") for number in rows["mean"])
    assert trace.of("buffer", "0.running_mean")["mean"].to_list() == [None] * 3


def test_a_skipped_step_runs_no_tap_and_an_excluded_layer_has_no_rows(path, monkeypatch):
    calls = []
    for name, tap in (("product", taps.product), ("gradient", taps.gradient)):
        monkeypatch.setattr(taps, name, lambda *given, tap=tap: (calls.append(step), tap(*given)))
    model = Classifier()
    optimizer, compiled = torch.optim.Adam(model.parameters()), torch.compile(model, fullgraph=True)
    with traintape.record(model, optimizer, path, strict=True, every=3, exclude=["*.down"]):
        for step in range(5):
            fit(compiled, optimizer, batches(step + 1, first=step))
    assert set(calls) == set(Trace(path).of("grad_output", "head")["step"]) == {0, 3}
    assert Trace(path).names("output") == {"", "blocks.0.up", "blocks.1.up", "head"}


def test_recorded_and_unrecorded_runs_each_find_their_own_code_in_the_cache(tmp_path, monkeypatch):
    def run(name, ends_early=False):
        torch.compiler.reset()
        counters.clear()
        model, (images, labels) = Classifier(), batches(1)[0]
        with contextlib.ExitStack() as stack:
            if name:
                stack.enter_context(traintape.record(model, None, tmp_path / name, strict=True))
            loss = F.cross_entropy(torch.compile(model, options=options)(images), labels)
            if ends_early:
                stack.close()
            loss.backward()
        return counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]

    # Keys that no earlier run has used, for kernels that are compiled already.
    options = {"unsafe_marked_cacheable_functions": {"test": uuid.uuid4().hex}}
    assert [run(None), run("early.parquet", ends_early=True), run("cached.parquet")] == [(0, 2), (0, 2), (2, 0)]
    assert Trace(tmp_path / "cached.parquet").names("grad_output") == {"", *LAYERS}
    monkeypatch.setattr(taps, "backward", [None])  # Code with taps would raise.
    assert run(None) == (2, 0)


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_warm_up_before_recording_is_not_compiled_again_and_the_report_says_what_is_missing(path, is_reset):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.Adam(model.parameters())
    fit(compiled, optimizer, batches(1))
    if is_reset:
        torch.compiler.reset()
    with traintape.record(model, optimizer, path, strict=True):
        fit(compiled, optimizer, batches(2))
    assert counters["stats"]["unique_graphs"] == 1 + is_reset
    assert any("before recording began" in reason for reason in reasons(Trace(path))) != is_reset


def test_nothing_of_the_run_stays_alive(path):
    model = Classifier()
    with traintape.record(model, None, path, strict=True):
        torch.compile(model, fullgraph=True)(images := batches(1)[0][0].clone()).sum().backward()
        links = [weakref.ref(own) for own in (model, model.head.weight, images)]
        del model, images
        gc.collect()
        assert [link() for link in links] == [None] * 3


def test_another_backend_says_why_it_has_no_layers_and_keeps_its_validation_loss(recorded):
    def train(record):
        model = Classifier()
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(lambda x, y: (z := model(x), F.cross_entropy(z, y)), backend="aot_eager", fullgraph=True)
        with record(model, optimizer):
            step(*batches(1)[0])[1].backward()
            optimizer.step()
            with torch.inference_mode():
                losses.append(step(*batches(2)[1])[1].item())
        return model

    losses = []
    trace = recorded(train)
    assert trace.values("cross_entropy", "criterion", phase="eval") == losses[1:]
    assert (len(trace.of("operand")), trace.names("output")) == (4, set())
    assert any("Inductor" in reason for reason in reasons(trace))


@pytest.mark.parametrize(
    ("setting", "device", "reason"),
    [("triton.cudagraphs", "meta", "CUDA graphs"), ("triton.cudagraphs", "cpu", None), ("cpp_wrapper", "cpu", "cpp")],
)
def test_taps_are_left_out_where_no_python_launches_the_kernels(setting, device, reason):
    def compile_fx(module, inputs, **options):
        return options

    tapping, options = inductor.Tapping(), {"config_patches": {setting: True}}
    given = tapping._compile(compile_fx, torch.fx.symbolic_trace(nn.ReLU()), [torch.ones(1, device=device)], **options)
    assert (given == options and reason in tapping.why_not) if reason else (given != options and not tapping.why_not)
