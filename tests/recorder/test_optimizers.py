"""Loops as people write them: scalers, accumulation, closures, several optimizers, validation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traintape
from harness import Trace, batches, digits, fit, mlp, ordinary


def total_norm(trace, step, kind="grad"):
    return (trace.of(kind, step=step)["l2"] ** 2).sum() ** 0.5


def scaled(fused, scale, unscales=False):
    def train(record):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=scale)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        with record(model, optimizer):
            for images, labels in batches(8):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = F.cross_entropy(model(images), labels)
                scaler.scale(loss).backward()
                if unscales:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
        return model

    return train


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler_losses_and_gradients_are_unscaled(recorded, fused, unscales):
    plain, trace = recorded(ordinary(mlp, batches(1))), recorded(scaled(fused, 1024.0, unscales))
    assert trace.values("loss")[0] == pytest.approx(plain.values("loss")[0], rel=1e-3)
    for kind in ("grad", "grad_output"):
        assert total_norm(trace, 0, kind) == pytest.approx(total_norm(plain, 0, kind), rel=1e-2)
    assert trace.values("grad_after", "signal")[0] == pytest.approx(total_norm(trace, 0))
    assert trace.values("loss_scale", "signal") == [1024] * 8


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_are_marked(recorded, fused):
    trace = recorded(scaled(fused, 2.0**22), on_non_finite="stop")
    skipped = set(trace.of("step", role="skipped")["step"])
    assert trace.steps == 8
    assert 0 in skipped and 7 not in skipped
    assert skipped == {step for step in range(8) if total_norm(trace, step, "update") == 0}


def test_accumulation_and_clipping(recorded):
    losses, norms = [], []

    def train(record):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses.clear(), norms.clear()
        with record(model, optimizer):
            for at, (images, labels) in enumerate(batches(6), 1):
                loss = F.cross_entropy(model(images), labels) / 3
                loss.backward()
                losses.append(loss.item())
                if at % 3 == 0:
                    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
                    optimizer.step()
                    optimizer.zero_grad()
        return model

    trace = recorded(train)
    assert trace.values("loss") == pytest.approx([sum(losses[:3]), sum(losses[3:])])
    assert trace.of("pass", phase="train")["step"].to_list() == [0, 0, 0, 1, 1, 1]
    assert trace.values("grad_after", "signal", backward=2) == pytest.approx(norms)
    assert trace.values("grad_before", "signal", backward=0) == [0, 0]
    assert total_norm(trace, 1) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda parameters: torch.optim.LBFGS(parameters, max_iter=4)])
def test_a_closures_first_call_gives_the_loss_and_the_gradients(recorded, make):
    firsts = []

    def train(record):
        model, [(images, labels)] = mlp(), batches(1)
        optimizer, calls = make(model.parameters()), []

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            calls.append((loss.item(), model[0].weight.grad.norm().item()))
            return loss

        with record(model, optimizer):
            for _ in range(3):
                calls.clear()
                optimizer.step(closure)
                firsts.append(calls[0])
        return model

    trace = recorded(train)
    assert trace.values("loss") == [loss for loss, _ in firsts[:3]]
    assert trace.of("grad", "0.weight")["l2"].to_list() == pytest.approx([norm for _, norm in firsts[:3]])


def test_the_gradient_is_read_before_nesterov_overwrites_it(recorded):
    def sgd(**options):
        return ordinary(mlp, batches(1), lambda parameters: torch.optim.SGD(parameters, lr=0.1, **options))

    assert total_norm(recorded(sgd(momentum=0.9, nesterov=True, foreach=True)), 0) == total_norm(recorded(sgd()), 0)


def test_a_subclass_that_calls_its_parents_step_steps_once(recorded):
    class Own(torch.optim.Adam):
        def step(self):
            return super().step()

    torch.optim.Adam(mlp().parameters())  # This gives the parent's `step` its hooks too.
    assert len(recorded(ordinary(mlp, make_optimizer=Own)).of("step")) == 3


def test_optimizers_that_step_together_share_a_step(recorded):
    def train(record):
        model = mlp()
        optimizers = [torch.optim.SGD(model[0].parameters(), lr=0.1), torch.optim.Adam(model[2].parameters())]
        with record(model, optimizers):
            for images, labels in batches(3):
                model.zero_grad()
                F.cross_entropy(model(images), labels).backward()
                for optimizer in optimizers:
                    optimizer.step()
        return model

    trace = recorded(train)
    assert (trace.steps, len(trace.values("loss")), len(trace.of("update"))) == (3, 3, 12)
    assert trace.names("update", optimizer="Adam") == {"2.weight", "2.bias"}


@pytest.mark.parametrize(("every", "measured"), [(1, 4), (2, 2)])
def test_optimizers_that_alternate_keep_their_own_series(recorded, every, measured):
    def train(record):
        nets = {"generator": nn.Linear(8, 64), "critic": nn.Linear(64, 1)}
        generator, critic = nets.values()
        optimizers = {name: torch.optim.Adam(net.parameters()) for name, net in nets.items()}
        with record(nets, optimizers):
            for images, _ in batches(4):
                fakes = generator(torch.randn(16, 8))
                critic.zero_grad()
                (F.softplus(critic(fakes.detach())) + F.softplus(-critic(images))).mean().backward()
                optimizers["critic"].step()
                generator.zero_grad()
                F.softplus(-critic(fakes)).mean().backward()
                optimizers["generator"].step()
        return [generator, critic]

    trace = recorded(train, every=every)
    assert trace.of("scalar", "loss")["optimizer"].to_list() == ["critic", "generator"] * 4
    for name in ("critic", "generator"):
        assert trace.of("update", f"{name}.weight")["optimizer"].to_list() == [name] * measured


def test_master_copies_are_named_after_their_place(recorded):
    def train(record):
        model = mlp().bfloat16()
        masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.5)
        with record(model, optimizer):
            for images, labels in batches(3):
                model.zero_grad()
                F.cross_entropy(model(images.bfloat16()), labels).backward()
                for master, parameter in zip(masters, model.parameters(), strict=True):
                    master.grad = parameter.grad.float()
                optimizer.step()
                for master, parameter in zip(masters, model.parameters(), strict=True):
                    parameter.data.copy_(master)
        return model

    trace = recorded(train)
    master = trace.row("update", "SGD.param_groups.0.0", step=1)["l2"]
    assert master == pytest.approx(0.5 * trace.row("grad", "0.weight", step=1)["l2"], rel=1e-4)
    assert trace.row("update", "0.weight", step=2)["l2"] == pytest.approx(master, rel=0.05)


def test_each_groups_rate_follows_its_scheduler(recorded):
    def train(record):
        model = mlp()
        optimizer = torch.optim.SGD(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1}], 0.5
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with record(model, optimizer):
            for batch in batches(3):
                fit(model, optimizer, [batch])
                scheduler.step()
        return model

    trace = recorded(train)
    assert [trace.values("lr", index=group) for group in (0, 1)] == [[0.5, 0.25, 0.125], [1, 0.5, 0.25]]


@pytest.mark.parametrize("with_gradients", [False, True])
def test_validation_belongs_to_the_step_before_and_a_teacher_is_neither(recorded, with_gradients):
    losses = []

    def train(record):
        model = mlp(nn.Dropout())
        teacher, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
        validation = DataLoader(TensorDataset(*(part[-32:] for part in digits())), batch_size=16)
        losses.clear()
        with record({"": model, "teacher": teacher}, optimizer):
            for _ in range(2):
                with torch.no_grad():
                    teacher(torch.ones(1, 64))
                fit(model.train(), optimizer, batches(2))
                with torch.set_grad_enabled(with_gradients):
                    losses.extend(F.cross_entropy(model.eval()(images), labels).item() for images, labels in validation)
        return model

    trace = recorded(train)
    assert trace.of("criterion", phase="eval").select("step", "value").rows() == list(
        zip([1, 1, 3, 3], losses, strict=True)
    )
    assert trace.names("pass", phase="other") == {"teacher"}
    assert len(trace.values("loss")) == 4
    assert trace.details("mode", "eval", phase="eval") == [{"modules": ["1"]}] * 4


def test_an_optimizer_that_is_built_anew_keeps_its_series(path):
    model = mlp()
    with traintape.record(model, None, path, strict=True):
        for _ in range(2):
            optimizer = torch.optim.Adam(model.parameters())
            fit(model, optimizer, batches(2))
    assert Trace(path).values("optimizer_steps", "signal", optimizer="Adam") == [1, 2, 1, 2]


def test_optimizers_that_step_within_the_backward_pass_share_a_step(recorded):
    def train(record):
        model = mlp()
        optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(
                lambda own: (optimizers[own].step(), optimizers[own].zero_grad())[1]
            )
        with record(model, list(optimizers.values())):
            for images, labels in batches(3):
                F.cross_entropy(model(images), labels).backward()
        return model

    trace = recorded(train)
    assert trace.of("update", "0.weight")["step"].to_list() == trace.of("scalar", "loss")["step"].to_list() == [0, 1, 2]
