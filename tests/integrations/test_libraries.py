"""Lightning, Hugging Face's Trainer, PEFT and pretrained models."""

import os
import pydoc_data.topics
from pathlib import Path

import lightning
import peft
import pytest
import timm
import torch
import torchmetrics
import transformers

import classify
import traintape
import with_lightning
import with_trainer
from harness import PROGRAMS, Trace, alarms, batches, bits, launch_and_compare, ordinary, python, report

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


def by_callback(program, callback, *arguments):
    assert bits(program.train(*arguments, [callback(strict=True, probe=True)])) == bits(program.train(*arguments))


def by_launcher(program, _, *arguments):
    launch_and_compare(["--probe"], PROGRAMS / f"{program.__name__}.py", *arguments)


@pytest.mark.parametrize("record", [by_callback, by_launcher])
def test_lightning(record):
    record(with_lightning, traintape.LightningCallback, 1)
    trace = Trace("trace.parquet")
    assert trace.of("update", "net.0.weight")["step"].to_list() == list(range(8))
    assert trace.values("train_loss") == trace.values("loss")
    assert trace.of("criterion", phase="eval")["step"].to_list()[-4:] == [3, 3, 7, 7]
    of_batches = trace.values("cross_entropy", "criterion", phase="eval")[-4:]
    assert trace.values("val_loss") == pytest.approx([sum(of_batches[:2]) / 2, sum(of_batches[2:]) / 2])
    assert [result["passed"] for result in trace.probed()] == [True] * 3
    assert alarms(trace.path) == []


@pytest.mark.parametrize("record", [by_callback, by_launcher])
def test_the_trainer(record):
    record(with_trainer, traintape.TrainerCallback)
    trace = Trace("trace.parquet")
    assert trace.of("backward")["step"].to_list() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert trace.values("logged/loss") == pytest.approx(trace.values("loss"), rel=1e-3)
    assert trace.values("grad_norm") == pytest.approx(trace.values("grad_after", "signal", backward=1), rel=1e-4)
    assert (
        trace.of("scalar", "eval_loss")["step"].to_list()
        == sorted(set(trace.of("criterion", phase="eval")["step"]))
        == [1, 3]
    )
    [evaluation] = report(trace.path)["run"]["evaluations"]
    assert [evaluation["first"], evaluation["last"]] == trace.values("eval_loss")
    assert trace.of("batch", "targets", phase="train")["fingerprint"].n_unique() == 8
    assert len(trace.of("grad_output", "transformer.h.0.attn.c_attn")) == 8
    assert [result["passed"] for result in trace.probed()] == [True] * 3
    assert alarms(trace.path) == []


def launch(source, *options):
    return python("-m", "traintape", "--strict", *options, "-m", source, env=os.environ | {"PYTHONPATH": str(PROGRAMS)})


FIRST_AND_RESUMED = {
    "with_trainer": (
        "train(save_strategy='steps', save_steps=4, output_dir='out')",
        "train(resume='out/checkpoint-4', max_steps=8, output_dir='out')",
    ),
    "with_lightning": (
        "train(1, epochs=1)",
        "train(1, resume=glob.glob('lightning_logs/**/*.ckpt', recursive=True)[0])",
    ),
}


@pytest.mark.parametrize("program", FIRST_AND_RESUMED)
def test_under_the_launcher_a_resumed_trainer_continues_its_run(program):
    first, resumed = FIRST_AND_RESUMED[program]
    for call in (first, resumed):
        Path("job.py").write_text(f"import glob\nfrom {program} import train\n{call}")
        launch("job")
    run = report("trace.parquet", "trace.1.parquet")["run"]
    assert (run["first_step"], run["steps"], run["skipped"]) == (0, 8, [])
    assert len(run["evaluations"]) == 1
    assert Trace("trace.parquet").of("signal", "grad_after")["step"].unique().sort().to_list() == [4, 5, 6, 7]
    assert {"with_trainer": "transformers", "with_lightning": "lightning"}[program] in run["versions"]


def test_the_launcher_and_a_callback_record_once():
    Path("job.py").write_text(
        "import traintape, with_trainer\nwith_trainer.train([traintape.TrainerCallback(probe=True)])"
    )
    said = [line for line in launch("job", "-o", "run.parquet").stderr.splitlines() if line.startswith("traintape:")]
    assert [path.name for path in Path().glob("*.parquet")] == ["run.parquet"] and len(said) == 1
    assert Trace("run.parquet").steps == 4 and len(Trace("run.parquet").probed()) == 3


def test_lightnings_metric_objects_are_mirrored():
    class WithMetrics(with_lightning.Classifier):
        def __init__(self):
            super().__init__()
            self.running, self.mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

        def training_step(self, batch):
            self.running((loss := super().training_step(batch)).detach())
            self.log("running", self.running)
            return loss

        def validation_step(self, batch):
            self.mean.update(self.net(batch[0]).mean())
            self.log("mean_logit", self.mean)

    quiet = {"enable_progress_bar": False, "logger": False, "num_sanity_val_steps": 0}
    callbacks = [traintape.LightningCallback(strict=True)]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(WithMetrics(), *(torch.utils.data.DataLoader(classify.data(), 16) for _ in range(2)))
    trace = Trace("trace.parquet")
    assert trace.values("mean_logit") == pytest.approx([trainer.callback_metrics["mean_logit"].item()])
    assert trace.values("running") == pytest.approx(trace.values("loss"))


def test_a_callback_probes_only_on_request():
    with_trainer.train([traintape.TrainerCallback("trainer.parquet")])
    with_lightning.train(1, [traintape.LightningCallback("lightning.parquet")])
    for trace in map(Trace, ["trainer.parquet", "lightning.parquet"]):
        assert trace.steps and trace.of("probe").is_empty()


@pytest.mark.parametrize("with_adapters", [False, True])
def test_distilgpt2_is_fine_tuned(recorded, with_adapters):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(pydoc_data.topics.topics["assignment"][:2000]).input_ids[:96]).view(3, 2, 16)

    def train(record):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        if with_adapters:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        with record(model, optimizer):
            for ids in tokens:
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return model

    trace = recorded(train, probe=with_adapters)
    moved = set(trace.of("update").filter(trace.of("update")["l2"] > 0)["name"])
    assert len(moved) == (12 if with_adapters else 76)
    assert all("lora_" in name for name in moved) == with_adapters
    assert alarms(trace.path) == []


def test_resnet_18_is_fine_tuned(recorded):
    data = [
        (torch.nn.functional.interpolate(images.view(-1, 1, 8, 8), 32).expand(-1, 3, -1, -1), labels)
        for images, labels in batches(3)
    ]

    def make():
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    trace = recorded(ordinary(make, data, lambda parameters: torch.optim.AdamW(parameters, lr=1e-4)), probe=True)
    assert trace.names("grad_output") == trace.names("output") >= {"layer1.0.bn2", "layer4.1.act2", "fc"}
    assert [result["passed"] for result in trace.probed()] == [True] * 3
    assert alarms(trace.path) == []
