"""diffusers: a U-Net learns to denoise digits, under Accelerate, in the loop of the library's examples."""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from libraries.data import digits
from libraries.logs import Logs

EPOCHS = 3


def train(
    logs: Logs,
    prediction_type: str = "epsilon",
    learning_rate: float = 1e-3,
    of_schedule: dict[str, Any] | None = None,
    accumulation: int = 1,
    max_grad_norm: float = 1.0,
    pixel_scale: float = 2.0,
    draws_target_again: bool = False,
    seeds_each_step: bool = False,
) -> float:
    set_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = UNet2DModel(
        8,
        1,
        1,
        layers_per_block=1,
        block_out_channels=(16, 32),
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    noising, average = DDPMScheduler(prediction_type=prediction_type), EMAModel(model.parameters())
    (images, _), (held_out, _) = digits()
    loader = DataLoader([{"input": image * pixel_scale - 1} for image in images], 32 // accumulation, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    usual = {"name": "cosine", "num_warmup_steps": 10, "num_training_steps": EPOCHS * len(loader) // accumulation}
    schedule = get_scheduler(optimizer=optimizer, **usual | (of_schedule or {}))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    def loss_of(clean: Tensor, is_redrawn: bool = False) -> Tensor:
        noise, times = torch.randn_like(clean), torch.randint(noising.config.num_train_timesteps, (len(clean),))
        target = noise if prediction_type == "epsilon" else noising.get_velocity(clean, noise, times)
        noisy = noising.add_noise(clean, torch.randn_like(clean) if is_redrawn else noise, times)
        return mse_loss(model(noisy, times).sample, target)

    step, total = 0, 0.0
    for _ in range(EPOCHS):
        for batch in loader:
            if seeds_each_step:
                set_seed(0)
            with accelerator.accumulate(model):
                loss = loss_of(batch["input"], draws_target_again)
                accelerator.backward(loss)
                total += loss.item() / accumulation
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), max_grad_norm)
                    logs.gradient_norm.append((step, float(norm)))
                    logs.learning_rate.append((step, schedule.get_last_lr()[0]))
                    logs.loss.append((step, total))
                    step, total = step + 1, 0.0
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.step(model.parameters())

    model.eval()
    torch.manual_seed(1)
    with torch.no_grad():
        logs.evaluation_losses.append(loss_of(held_out * pixel_scale - 1).item())
    return logs.evaluation_losses[-1]
