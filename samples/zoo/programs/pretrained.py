"""Published models, downloaded from Hugging Face. Their libraries are imported late, since only these need them."""

import torch
import torch.nn.functional as F

from zoo import data
from zoo.case import program
from zoo.loop import Record
from zoo.programs.common import batches, descend


@program("lr-too-low flat-loss dead-units bad-init zero-gradient", downloads=True)
def resnet_fine_tuned(record: Record) -> None:
    """ResNet-18 as R. Wightman, H. Touvron and H. Jégou trained it on ImageNet."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    backbone = [weight for name, weight in model.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": backbone, "lr": 1e-4}, {"params": model.fc.parameters(), "lr": 5e-3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    digits = data.digits(1, 8, 8)
    images = F.interpolate((digits.x - 0.45) / 0.225, size=40, mode="bilinear").expand(-1, 3, -1, -1)
    with record(model, optimizer):
        for x, y in batches(data.Samples(images, digits.y), 12, steps=24):
            descend(optimizer, F.cross_entropy(model(x), y))


@program("zero-gradient missing-gradient lr-too-low flat-loss bad-init input-scale", downloads=True)
def lora(record: Record) -> None:
    """Adapters on Hugging Face's DistilGPT2."""
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(data.english()[:8000], verbose=False).input_ids[:1200]).view(-1, 24)
    adapters = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapters).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 5e-4)
    with record(model, optimizer):
        for x, y in batches(data.Samples(tokens, tokens), 2, steps=16):
            descend(optimizer, model(input_ids=x, labels=y).loss)
