"""Several models in one trace: trials are judged by themselves, and copies are not counted."""

import copy
import json
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import traintape
from harness import alarms, analyze, digits, first_line, fit, mlp, python, report

IMAGES, LABELS = digits()
pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


def draws(steps, pool=range(1797), labels=LABELS):
    pool = torch.tensor(pool)
    return [(IMAGES[index], labels[index]) for index in pool[torch.randint(len(pool), (steps, 32))]]


def noise(steps):
    return [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(steps)]


def launch(source, *options):
    with open("train.py", "w") as script:
        script.write("import torch\nfrom torch import nn\ntorch.manual_seed(0)\n" + textwrap.dedent(source))
    python("-m", "traintape", "--strict", *options, "train.py")
    return report("trace.parquet")


def causes(*paths):
    return [(own["rule"], own.get("trial")) for own in alarms(*paths) if own["caused_by"] is None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("every", [1, 7])
def test_the_faulty_trial_is_named_at_home_and_in_a_bundle(path, every):
    models = [mlp() for _ in range(3)]
    with traintape.record(models, None, path, strict=True, every=every):
        for model, data in zip(models, [draws(100), noise(120), draws(100)], strict=True):
            fit(model, torch.optim.Adam(model.parameters(), 3e-3), data)
    run = report(path)["run"]
    assert [(own["first_step"], own["last_step"]) for own in run["trials"]] == [(0, 99), (100, 219), (220, 319)]
    assert [own["trial"] for own in run["losses"]] == [1, 2, 3]
    assert first_line(path, status=1).endswith("after 120 steps, in trial 2 of 3")
    analyze("share", path, "--anonymize", "-o", "report.zip", status=0)
    assert causes(path) == causes("report.zip") == [("flat-loss", 2)]


def test_a_model_that_is_drawn_anew_for_a_new_optimizer_is_a_new_trial(path):
    with traintape.record(model := mlp(), None, path, strict=True):
        for data in (draws(100), noise(120)):
            model.load_state_dict(mlp().state_dict())
            fit(model, torch.optim.Adam(model.parameters(), 3e-3), data)
    assert causes(path) == [("flat-loss", 2)]


@pytest.mark.parametrize("client", ["copy.deepcopy(shared)", "local"])
def test_federated_averaging_is_one_healthy_run(client):
    found = launch(f"""
        import copy
        shared, local = nn.Linear(8, 4), nn.Linear(8, 4)
        for round in range(5):
            states = []
            for _ in range(3):
                (model := {client}).load_state_dict(shared.state_dict())
                optimizer = torch.optim.Adam(model.parameters(), 3e-2)
                for x in torch.randn(20, 32, 8):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
                    optimizer.step()
                states.append(copy.deepcopy(model.state_dict()))
            shared.load_state_dict({{key: sum(state[key] for state in states) / 3 for key in states[0]}})
    """)
    assert "trials" not in found["run"] and causes("trace.parquet") == []


def test_a_new_optimizer_alone_begins_no_trial(path):
    with traintape.record(model := mlp(), None, path, strict=True):
        for rate in (3e-3, 1e-3):
            fit(model, torch.optim.Adam(model.parameters(), rate), draws(60))
    assert "trials" not in report(path)["run"]


@pytest.mark.parametrize("leaky_fold", [None, 2])
def test_each_fold_is_held_against_its_own_training_samples(path, leaky_fold):
    def evaluate(model, fold):
        with torch.no_grad():
            F.cross_entropy(model(IMAGES[fold:600:3]), LABELS[fold:600:3])

    models = [mlp() for _ in range(3)]
    with traintape.record(models, None, path, strict=True):
        for fold, model in enumerate(models):
            pool = [index for index in range(600) if index % 3 != fold or (fold == leaky_fold and index < 150)]
            evaluate(model, fold)
            fit(model, torch.optim.Adam(model.parameters(), 3e-3), draws(80, pool))
            evaluate(model, fold)
    assert causes(path) == ([] if leaky_fold is None else [("eval-leak", 3)])
    assert [own["values"] for own in report(path)["run"]["evaluations"]] == [2, 2, 2]


def test_the_launcher_finds_any_number_of_trials():
    found = launch("""
        for trial in range(40):
            model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
            optimizer = torch.optim.Adam(model.parameters(), 1e-2)
            for step in range(12):
                x = torch.randn(32, 8) * (torch.nan if (trial, step) == (37, 5) else 1)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
                optimizer.step()
    """)
    assert [own["first_step"] for own in found["run"]["trials"]] == list(range(0, 480, 12))
    assert causes("trace.parquet") == [("non-finite", 38)]
    assert "in the batch's inputs" in found["findings"][0]["message"]


@pytest.mark.parametrize("every", ["1", "5"])
def test_trials_in_threads_have_their_own_numbers_and_verdicts(every):
    found = launch(
        """
        import json, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.data import DataLoader, TensorDataset
        sys.setswitchinterval(1e-5)
        all_three = threading.Barrier(3)

        def trial(number):
            x = torch.randn(1100 + 32 * number, 16)
            y = torch.randint(4, (len(x),)) if number == 1 else x[:, :4].argmax(1)
            model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
            optimizer, losses, evaluations = torch.optim.Adam(model[2 * (number == 2) :].parameters(), 3e-3), [], []
            loader = DataLoader(TensorDataset(x[100:], y[100:]), 32, shuffle=True, drop_last=True)
            for epoch in range(3):
                for inputs, targets in loader:
                    if number < 3 and len(losses) < 80:
                        all_three.wait(60)
                    if number != 4:
                        optimizer.zero_grad()
                    (loss := nn.functional.cross_entropy(model(inputs), targets)).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 10.0 + number)
                    optimizer.step()
                    losses.append(loss.item())
                with torch.no_grad():
                    evaluations.append(nn.functional.cross_entropy(model(x[:100]), y[:100]).item())
            return [losses[0], losses[-1], evaluations[0], evaluations[-1], len(losses)]

        with open("logs.json", "w") as file:
            json.dump(list(ThreadPoolExecutor(3).map(trial, range(5))), file)
        """,
        "--every",
        every,
    )
    run, logs = found["run"], json.loads(Path("logs.json").read_text())
    assert len(run["trials"]) == 5 and run["steps"] == sum(own[-1] for own in logs)
    ours = [
        [loss["first"], loss["last"], evaluation["first"], evaluation["last"], rate["values"]]
        for loss, evaluation, rate in zip(run["losses"], run["evaluations"], run["learning_rates"], strict=True)
    ]
    numbers = [ours.index(pytest.approx(own)) + 1 for own in logs]
    analyze("share", "trace.parquet", "--anonymize", "-o", "report.zip", status=0)
    expected = {("flat-loss", numbers[1]), ("not-in-optimizer", numbers[2]), ("stale-gradient", numbers[4])}
    assert set(causes("trace.parquet")) == set(causes("report.zip")) == expected
    assert run["clipping"]["steps"] == run["steps"]


def test_a_reloaded_model_is_not_counted():
    run = launch("""
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x in torch.randn(20, 32, 8):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
        torch.save(model, "best.pt")
        model = torch.load("best.pt", weights_only=False)
        with torch.no_grad():
            model(x)
    """)["run"]
    assert run["parameters"] == run["parameters_with_gradient"] == run["parameters_updated"] == 4


def test_an_averaged_or_a_target_copy_is_not_counted(path):
    model = mlp()
    average, target = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with traintape.record({"model": model, "average": average, "target": target}, optimizer, path, strict=True):
        for images, labels in draws(20):
            with torch.no_grad():
                target(images)
            fit(model, optimizer, [(images, labels)])
            average.update_parameters(model)
    assert "4 trainable, all with a gradient, all updated; 8 not trained" in analyze(path, "--no-plots").stdout


def test_stages_within_one_model_have_a_loss_each(path):
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 10))
    with traintape.record(model, None, path, strict=True):
        for layer in model:
            model.requires_grad_(False)
            fit(model, torch.optim.Adam(layer.requires_grad_().parameters(), 1e-2), draws(40))
    run = report(path)["run"]
    assert "trials" not in run and [loss["optimizer"] for loss in run["losses"]] == ["stage 1", "stage 2"]
