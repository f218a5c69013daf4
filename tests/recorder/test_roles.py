"""The trace says what each module and optimizer is, whatever its class is called."""

import pytest
import torch
from torch import nn

import traintape
from harness import Trace, mlp, ordinary
from traintape import _native
from traintape._inspect import roles
from traintape._integrations import Integration


class NormedProjection(nn.Linear):
    @property
    def in_features(self):
        raise AssertionError("the recorder ran a property of the user's")


class MyAttention(nn.Module):
    pass


def described(path, **modules):
    model = nn.ModuleDict(modules)
    with traintape.record(model, None, path, strict=True):
        pass
    trace = Trace(path)
    details = zip(trace.of("module")["name"], trace.details("module"), strict=True)
    return {name: (detail.get("roles"), detail.get("fan_in")) for name, detail in details}


def test_modules_get_their_roles_and_fan_in_by_their_class(path):
    class Projection(nn.Linear):
        pass

    assert described(
        path,
        subclass=Projection(5, 3),
        grouped=nn.Conv2d(6, 4, (3, 2), groups=2),
        upsampling=nn.ConvTranspose2d(8, 2, 4, stride=2),
        lazy=nn.LazyLinear(3),
        norm=nn.InstanceNorm1d(3),
        attention=nn.MultiheadAttention(4, 2),
        log=nn.LogSoftmax(1),
        own=MyAttention(),
    ) == {
        "": (None, None),
        "subclass": (["linear"], 5),
        "grouped": (["convolution"], 3 * 3 * 2),
        "upsampling": (["convolution"], 8 * 2 * 2),
        "lazy": (["linear"], None),
        "norm": (["norm"], None),
        "attention": (["attention"], None),
        "attention.out_proj": (["linear", "parameter_container"], 4),
        "log": (["softmax_variant"], None),
        "own": (None, None),
    }


def test_a_role_runs_no_code_of_the_users_and_ignores_words_in_a_name(path):
    layer = nn.Linear(5, 3)
    layer.__class__ = NormedProjection
    assert described(path, layer=layer)["layer"] == (["linear"], 5)


def test_an_integration_adds_the_roles_of_its_library(path):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.pytorch_utils import Conv1D

    class Scale(LlamaRMSNorm):
        pass

    found = described(path, transposed=Conv1D(12, 4), scale=Scale(4))
    assert (found["transposed"], found["scale"]) == ((["linear"], 4), (["norm"], None))


class Madam(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "family"),
    [(Madam, "sgd"), (torch.optim.AdamW, "adam"), (torch.optim.RAdam, "radam"), (torch.optim.Adagrad, None)],
)
def test_an_optimizer_gets_its_family_by_its_class(recorded, kind, family):
    [detail] = recorded(ordinary(mlp, make_optimizer=kind)).details("optimizer")
    assert detail.get("family") == family


def test_only_declared_roles_and_families_are_used():
    assert roles.TORCH_ROLES.keys() <= set(_native.module_roles())
    assert roles.TORCH_FAMILIES.keys() <= set(_native.optimizer_families())
    for field in ("module_roles", "optimizer_families"):
        with pytest.raises(ValueError, match="'atention' is not declared"):
            Integration(**{field: {"library.Class": "atention"}})
