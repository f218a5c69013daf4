"""timm: its models, optimizers, schedules, mixup and averaging classify digits, in the loop of its training script."""

from typing import Any

import timm
import torch
from timm.data import Mixup
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import AverageMeter, ModelEmaV3, dispatch_clip_grad, random_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from libraries.data import digits
from libraries.logs import Logs

SMALL_VIT = {"img_size": 8, "patch_size": 2, "in_chans": 1, "embed_dim": 48, "depth": 3, "num_heads": 3}


def _validate(model: nn.Module, loader: DataLoader[Any]) -> float:
    model.eval()
    losses = AverageMeter()
    with torch.no_grad():
        for images, labels in loader:
            losses.update(nn.functional.cross_entropy(model(images), labels).item(), len(labels))
    return float(losses.avg)


def train(
    logs: Logs,
    is_pretrained: bool = False,
    of_model: dict[str, Any] | None = None,
    of_schedule: dict[str, Any] | None = None,
    clipping: tuple[float, str] | None = None,
    mixes_up: bool = False,
    pixel_scale: float = 1.0,
    is_sorted: bool = False,
    steps_schedule_by_batch: bool = False,
    resets_head_late: bool = False,
    **of_optimizer: Any,
) -> float:
    random_seed(0)
    if is_pretrained:
        model, epochs, size = timm.create_model("resnet18.a1_in1k", True, num_classes=10, in_chans=1), 2, 32
    else:
        model, epochs, size = (
            timm.create_model("vit_tiny_patch16_224", num_classes=10, **SMALL_VIT | (of_model or {})),
            6,
            8,
        )

    def loader(images: Tensor, labels: Tensor, shuffle: bool) -> DataLoader[Any]:
        pixels = (nn.functional.interpolate(images, size, mode="bilinear") * pixel_scale - 0.3) / 0.38
        return DataLoader(TensorDataset(pixels, labels), 32, shuffle, drop_last=shuffle)

    training, held_out = digits(is_sorted)
    batches, validation = loader(*training, not is_sorted), loader(*held_out, False)
    optimizer = create_optimizer_v2(model, **{"opt": "adamw", "lr": 2e-3, "weight_decay": 0.01} | of_optimizer)
    if resets_head_late:
        model.reset_classifier(10)
    schedule, _ = create_scheduler_v2(optimizer, **{"num_epochs": epochs, "warmup_epochs": 0} | (of_schedule or {}))
    mixup = Mixup(0.2, num_classes=10) if mixes_up else None
    average = ModelEmaV3(model, 0.9) if mixes_up else None
    criterion = SoftTargetCrossEntropy() if mixes_up else LabelSmoothingCrossEntropy()

    step = 0
    for epoch in range(epochs):
        model.train()
        for images, labels in batches:
            if mixup:
                images, labels = mixup(images, labels)
            loss = criterion(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            if clipping:
                dispatch_clip_grad(model.parameters(), *clipping)
            logs.loss.append((step, loss.item()))
            logs.learning_rate.append((step, optimizer.param_groups[0]["lr"]))
            optimizer.step()
            step += 1
            if average:
                average.update(model)
            if steps_schedule_by_batch:
                schedule.step(step)
        logs.evaluation_losses.append(_validate(model, validation))
        if average:
            _validate(average, validation)
        if not steps_schedule_by_batch:
            schedule.step(epoch + 1)
    return logs.evaluation_losses[-1]
