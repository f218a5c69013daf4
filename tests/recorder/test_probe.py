"""The probe stores measurements. It takes a slice of the batch, little memory, and nothing from the compiler."""

import json
import queue
import zipfile
from collections import Counter

import polars as pl
import pytest
import torch
import transformers
from test_checks import Apply, reader
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import traintape
from harness import SHOWS_KEYWORDS, Trace, alarms, analyze, batches, fit, mlp, ordinary, report
from traintape._inspect.nested import tensors_in

IDS = torch.randint(1, 300, (16, 200), generator=torch.Generator().manual_seed(0))


class Watch(TorchDispatchMode):
    """Notes the largest tensor that any op makes."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.largest = max([self.largest, *(own.numel() * own.element_size() for own in tensors_in(result))])
        return result


def probed(path, model, *args, batch_size=None, **kwargs):
    """Whether the gradient flows, the modules that mix, and the shapes of the first input that the probe gave."""
    # The probe would put a list back as it was.
    shapes = queue.SimpleQueue()
    model.register_forward_pre_hook(lambda _, *given: shapes.put(tensors_in(given)[0].shape), with_kwargs=True)
    with traintape.record(model, None, path, probe=True, strict=True):
        for _ in DataLoader(TensorDataset(torch.zeros(batch_size)), batch_size) if batch_size else [None]:
            tensors_in(model(*args, **kwargs))[0].sum().backward()
    [flow], [independence] = (Trace(path).probed(name) for name in ("gradient_flow", "batch_independence"))
    assert independence["passed"] is not None, independence
    return flow["passed"], independence["culprits"], {*[shapes.get() for _ in range(shapes.qsize())][1:]}


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in numbers_in(item)
        ]
    return [value] * isinstance(value, float)


def with_detail(trace, check, detail):
    is_it = (pl.col("kind") == "probe") & (pl.col("name") == check)
    changed = pl.when(is_it).then(pl.lit(json.dumps(detail))).otherwise("detail")
    trace.rows.with_columns(detail=changed).write_parquet(trace.path)
    return trace.path


def test_the_trace_holds_measurements_of_two_digits_and_no_verdict(recorded):
    trace = recorded(ordinary(reader(False, False)), probe=True)
    details = trace.details("probe")
    assert [list(detail) for detail in details] == [["gradients"], ["changes"], ["without_gradient"]]
    numbers = [number for number in numbers_in(details) if number]
    assert len(numbers) > 8 and numbers == [float(f"{number:.1e}") for number in numbers]
    [trial] = details[1]["changes"]["trials"]
    [output] = trial["outputs"]
    assert (output["dtype"], output["noise"]) == ("float32", 0) and output["to_others"] > 0.01
    assert [(call["module"], "inputs" in call) for call in trial["calls"]] == [("rnn", False), ("", False)]
    text = analyze(trace.path, "--no-plots").stdout
    assert "  passed: gradient flow and differentiable\n" in text
    assert "  batch independence failed: samples first mix in module rnn\n" in text


@pytest.mark.parametrize(("dtype", "rules"), [("float16", ["batch-mixing"]), ("bfloat16", [])])
def test_the_analyzer_judges_the_measurements(recorded, dtype, rules):
    trace = recorded(ordinary(mlp), probe=True)
    [detail] = trace.details("probe", "batch_independence")
    detail["changes"]["trials"][0]["outputs"][0] |= {"dtype": dtype, "to_others": 0.01}
    assert [finding["rule"] for finding in alarms(with_detail(trace, "batch_independence", detail))] == rules


def test_a_verdict_of_format_1_still_gives_its_finding(recorded, tmp_path):
    trace = recorded(ordinary(reader(False, True)), probe=True)
    verdict = {"passed": False, "culprits": ["rnn"], "notes": ["samples first mix in module rnn"]}
    [finding] = alarms(with_detail(trace, "batch_independence", verdict))
    assert (finding["rule"], finding["where"]) == ("batch-mixing", ["rnn"])
    analyze("share", trace.path, "--anonymize", "-o", bundle := tmp_path / "report.zip", status=0)
    assert [finding["rule"] for finding in alarms(bundle)] == ["batch-mixing"]


def test_an_anonymized_bundle_has_the_same_verdicts_under_other_names(path):
    def forward(self, given):
        return {"zorb_logits": self.zorb_head(self.zorb_body(given["zorb_pixels"]).detach())}

    model = Apply(forward, zorb_body=nn.Linear(64, 8), zorb_head=nn.Sequential(nn.Linear(8, 3), nn.Softmax(0)))
    with traintape.record({"zorb_model": model}, None, path, probe=True, strict=True):
        model({"zorb_pixels": batches(1)[0][0]})["zorb_logits"][0, 0].backward()
    analyze("share", path, "--anonymize", "-o", bundle := path.with_name("report.zip"), status=0)
    with zipfile.ZipFile(bundle) as entries:
        hidden = "".join(pl.read_parquet(entries.read("trace.parquet")).filter(kind="probe")["detail"])
    plain = "".join(Trace(path).of("probe")["detail"])
    assert all(f"zorb_{name}" in plain for name in ("model", "body", "logits", "pixels")) and "zorb" not in hidden
    key, body = json.loads(path.with_name("report.key.json").read_text()), "zorb_model.zorb_body"
    assert [(own["passed"], [key[name] for name in own["culprits"]]) for own in report(bundle)["run"]["probe"]] == [
        (False, [body]),
        (False, ["zorb_model.zorb_head.1"]),
        (False, [f"{body}.weight", f"{body}.bias"]),
    ]


def test_a_gradient_that_is_not_finite_is_stored(path):
    model = nn.Sequential(nn.Linear(64, 8), Apply(lambda _, x: (x * 0).sqrt()))
    assert probed(path, model, batches(1)[0][0])[0] is False
    assert Trace(path).details("probe", "gradient_flow")[0]["gradients"]["tensors"] == [
        {"name": "input", "norm": "NaN"}
    ]


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=300, n_positions=256, n_embd=18, n_layer=1, n_head=2)
    )


@pytest.mark.skipif(not SHOWS_KEYWORDS, reason="this PyTorch's hooks see no keyword arguments")
@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("prompt", [0, 150])
def test_a_language_model_is_probed_on_a_few_short_samples(path, batch_size, prompt):
    ids, labels = IDS.clone(), IDS.clone()
    ids[:, :prompt], labels[:, :prompt] = 0, -100
    given = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    assert probed(path, gpt2(), batch_size=batch_size, **given) == (True, [], {(4, 32)})


def test_a_decoders_own_length_is_cut_too(path):
    def forward(self, ids, targets):
        lengths.put(targets.shape[1])
        return self.embed(targets) + self.embed(ids).mean(1, keepdim=True)

    lengths, model = queue.SimpleQueue(), Apply(forward, embed=nn.Embedding(300, 8))
    assert probed(path, model, IDS, IDS[:, :100]) == (True, [], {(4, 32)})
    assert [lengths.get(), lengths.get()] == [100, 24]


@pytest.mark.parametrize(("batch_first", "culprits"), [(True, []), (False, ["rnn"])])
def test_a_slice_shows_a_missing_batch_first(path, batch_first, culprits):
    rnn = nn.GRU(8, 8, batch_first=batch_first)
    model = Apply(lambda self, ids: self.rnn(self.embed(ids))[0], embed=nn.Embedding(300, 8), rnn=rnn)
    assert probed(path, model, IDS, batch_size=16) == (True, culprits, {(4, 32)})


@pytest.mark.parametrize(("batch_size", "shape"), [(16, (32, 4, 8)), (None, (4, 16, 8))])
def test_a_sequence_first_model_is_cut_with_its_masks(path, batch_size, shape):
    masks = nn.Transformer.generate_square_subsequent_mask(200), torch.zeros(16, 200)
    model, x = nn.TransformerEncoderLayer(8, 2, 12), torch.randn(200, 16, 8)
    assert probed(path, model, x, *masks, batch_size=batch_size) == (True, [], {shape})


def test_the_slice_is_not_as_large_as_another_axis(path):
    model = nn.Sequential(nn.Linear(16, 4), nn.Softmax(dim=0))
    assert probed(path, model, torch.randn(16, 16), batch_size=16) == (True, ["1"], {(3, 16)})


def test_a_model_that_needs_the_whole_batch_gets_it(path):
    model = Apply(lambda self, x: self.head(x.view(16, 64)).softmax(0), head=nn.Linear(64, 10))
    assert probed(path, model, batches(1)[0][0]) == (True, [""], {(4, 64), (16, 64)})


@pytest.mark.parametrize(
    ("forward", "indices", "shape"),
    [
        (lambda x, last: x[torch.arange(len(x)), last], torch.full([16], 199), (4, 200, 8)),
        (lambda x, order: x + 0 * x[order], torch.arange(16).flip(0), (16, 32, 8)),
        (lambda x, edges: x + 0 * x[edges[0]].sum(), torch.tensor([[15, 0, 1], [2, 3, 9]]), (16, 32, 8)),
    ],
)
def test_an_axis_that_indices_point_into_is_not_cut(path, forward, indices, shape):
    """On CUDA, an index out of range would end the run."""
    model = Apply(lambda self, x, indices: self.head(forward(x, indices)), head=nn.Linear(8, 10))
    assert probed(path, model, torch.randn(16, 200, 8), indices, batch_size=16) == (True, [], {shape})


def test_the_checks_make_no_tensor_larger_than_the_output():
    model = nn.Sequential(nn.Embedding(300, 8), nn.Linear(8, 1000))
    with Watch() as watch:
        assert traintape.check_batch_independence(model, IDS) and traintape.check_gradient_flow(model, IDS)
    assert watch.largest == IDS.numel() * 1000 * 4


@pytest.mark.parametrize("how", ["probe", "checks"])
def test_compiled_blocks_stay_compiled_and_are_compiled_no_more_often(path, how):
    def train(is_checked):
        torch.compiler.reset()
        counts = Counter()

        def backend(graph, _):
            counts["compiled"] += 1
            return lambda *args: counts.update(["run"]) or graph(*args)

        block = torch.compile(Apply(lambda self, x: self.layer(x).tanh(), layer=nn.Linear(32, 32)), backend=backend)
        model, [(images, _)] = mlp(block), batches(1, size=6)
        with traintape.record(model, None, path, probe=is_checked and how == "probe", strict=True):
            if is_checked and how == "checks":
                assert traintape.check_gradient_flow(model, images)
                assert traintape.check_batch_independence(model, images)
            fit(model, torch.optim.SGD(model.parameters()), batches(3) + batches(2, size=5))
        return counts

    assert train(is_checked=True) == train(is_checked=False) == {"compiled": 2, "run": 5}
