"""From the second step on, module calls are seen without PyTorch's hooks. Nothing but the time may differ."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from polars.testing import assert_frame_equal
from torch import nn
from torch.utils.checkpoint import checkpoint

import traintape
from harness import Trace, batches, fit, has_global_hooks, mlp

OUTSIDER = nn.Tanh()


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Pair(nn.Module):
    def forward(self, pair, gate=None, scale=1.0, extras=None):
        return pair[0] * gate * scale, None, (pair[1].relu(),)


class Failing(nn.Module):
    def forward(self, x):
        raise ValueError


class Unusual(nn.Module):
    """It calls itself and a module outside it, passes tuples, keywords and a dict, and catches an exception."""

    def __init__(self):
        super().__init__()
        self.body, self.pair, self.failing, self.hooked = mlp(nn.Dropout(0.1)), Pair(), Failing(), []

    def forward(self, x, again=True):
        self.hooked.append(has_global_hooks())
        y = self(x, again=False) if again else checkpoint(self.body, x, use_reentrant=False)
        with contextlib.suppress(ValueError):
            self.failing(y)
        first, _, (second,) = self.pair((y, OUTSIDER(y)), gate=y.sigmoid(), scale=2)
        return self.pair((first, second), gate=first, extras={"unused": second})[0] + second


def rows_of(trace):
    rows = trace.rows.filter(~trace.rows["kind"].is_in(["run", "pass", "step"]), trace.rows["name"] != "memory")
    return rows.drop("run", "fingerprint")


@pytest.mark.parametrize("has_own_hook", [False, True])
def test_the_rows_are_those_that_the_hooks_give(recorded, has_own_hook):
    def train(record):
        models.append(model := Unusual())
        if has_own_hook:
            model.body[0].register_forward_hook(lambda _, __, output: 2 * output)
        with record(model, optimizer := torch.optim.Adam(model.parameters())):
            fit(model, optimizer, batches(4))
        return model

    models = []
    direct = rows_of(recorded(train))
    assert models[-1].hooked == [True] * 2 + [False] * 6
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert_frame_equal(direct, rows_of(recorded(train)))
    assert all(models[-1].hooked) and not has_global_hooks() and "_register_hook" not in vars(torch.autograd.Function)


def test_the_programs_own_hooks_on_a_node_run_can_be_removed_and_are_freed(path):
    class Hook:
        def __call__(self, gradients):
            calls.append(self.name)

    optimizer, calls = torch.optim.Adam((model := mlp()).parameters()), []
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, batches(1))
        output, kept, removed = model(batches(1)[0][0]), Hook(), Hook()
        kept.name, removed.name, kept.cycle = "kept", "removed", output.grad_fn
        output.grad_fn.register_prehook(kept)
        output.grad_fn.register_prehook(removed).remove()
        output.sum().backward()
        optimizer.step()
        link = weakref.ref(kept)
        del output, kept
        gc.collect()
        assert link() is None and calls == ["kept"]
    assert "" in Trace(path).names("grad_output", step=1)


def test_a_call_from_another_thread_brings_the_hooks_back_and_is_recorded_once(path):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, batches(2))
        assert not has_global_hooks()
        (thread := threading.Thread(target=fit, args=[model, optimizer, batches(1)])).start()
        thread.join()
        assert has_global_hooks()
    outputs = Trace(path).of("output")
    assert outputs["step"].value_counts()["count"].to_list() == [len(list(model.modules()))] * 3 and set(
        outputs["call"]
    ) == {0}


def test_code_that_is_first_compiled_in_mid_run_is_compiled_once(recorded):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.steps = mlp(), 0
            self.compiled = torch.compile(lambda x: self.body(x), backend=lambda own, _: graphs.append(own) or own)

        def forward(self, x):
            self.steps += 1
            return self.body(x) if self.steps < 3 else self.compiled(x)

    def train(record):
        torch.compiler.reset()
        with record(model := Late(), optimizer := torch.optim.Adam(model.parameters())):
            fit(model, optimizer, batches(6))
        return model

    graphs = []
    assert len(set(recorded(train).of("output")["step"])) == 6 and len(graphs) == 2


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions switch it on in another way")
def test_compiled_autograd_may_begin_in_mid_run(recorded):
    def train(record):
        torch.compiler.reset()
        with record(model := mlp(), optimizer := torch.optim.Adam(model.parameters())):
            fit(model, optimizer, batches(2))
            for images, labels in batches(2):
                loss = F.cross_entropy(model(images), labels)
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
                    loss.backward()
                optimizer.step()
        return model

    assert len(recorded(train).values("loss")) == 4


def test_the_profiler_still_names_modules(path):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with traintape.record(model, optimizer, path, strict=True):
        fit(model, optimizer, batches(1))
        with torch.profiler.profile(with_stack=True) as profile:
            fit(model, optimizer, batches(1))
    profile.export_chrome_trace(str(exported := path.with_suffix(".json")))
    assert "nn.Module: Linear_0" in exported.read_text()
