"""Records the trajectories of the references that need PyTorch.

pip install torch==2.13.0 schedulefree==1.4.1 prodigyopt==1.1.2 pytorch-optimizer==4.1.2
cd tests && python -m support.record
"""

import importlib

import numpy as np

from . import trajectories

ADAM = {"learning_rate": 0.02, "beta_1": 0.7, "beta_2": 0.9, "epsilon": 1e-3}
TORCH_ADAM = {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3}
WARM = {"weight_decay": 0.1, "warmup_steps": 7, "r": 0.5, "weight_lr_power": 1.0}
PRODIGY = {
    "d0": 1e-3,
    "d_coef": 0.5,
    "growth_rate": 1.2,
    "weight_decay": 0.1,
    "safeguard_warmup": True,
}

# name: kopt's class and settings, then the reference's
CASES = {
    "adamw": ("AdamW", {}, "torch.optim.AdamW", {}),
    "adamw-unusual": (
        "AdamW",
        ADAM | {"weight_decay": 0.3},
        "torch.optim.AdamW",
        TORCH_ADAM | {"weight_decay": 0.3},
    ),
    "amsgrad": ("Adam", {"amsgrad": True}, "torch.optim.Adam", {"amsgrad": True}),
    "amsgrad-unusual": (
        "Adam",
        ADAM | {"amsgrad": True},
        "torch.optim.Adam",
        TORCH_ADAM | {"amsgrad": True},
    ),
    "radam": ("RAdam", {}, "torch.optim.RAdam", {}),
    "radam-unusual": ("RAdam", ADAM, "torch.optim.RAdam", TORCH_ADAM),
    "adamax": ("Adamax", {}, "torch.optim.Adamax", {}),
    "adamax-unusual": ("Adamax", ADAM, "torch.optim.Adamax", TORCH_ADAM),
    "adadelta": ("Adadelta", {}, "torch.optim.Adadelta", {}),
    "adadelta-unusual": (
        "Adadelta",
        {"learning_rate": 0.3, "rho": 0.5, "epsilon": 1e-3},
        "torch.optim.Adadelta",
        {"lr": 0.3, "rho": 0.5, "eps": 1e-3},
    ),
    "schedule-free-adamw": ("ScheduleFreeAdamW", {}, "schedulefree.AdamWScheduleFree", {}),
    "schedule-free-adamw-unusual": (
        "ScheduleFreeAdamW",
        ADAM | WARM,
        "schedulefree.AdamWScheduleFree",
        TORCH_ADAM | WARM,
    ),
    "schedule-free-sgd": ("ScheduleFreeSGD", {}, "schedulefree.SGDScheduleFree", {"lr": 0.1}),
    "schedule-free-sgd-unusual": (
        "ScheduleFreeSGD",
        {"learning_rate": 1, "momentum": 0.6} | WARM,
        "schedulefree.SGDScheduleFree",
        {"momentum": 0.6} | WARM,
    ),
    "prodigy": ("Prodigy", {}, "prodigyopt.Prodigy", {}),
    "prodigy-unusual": (
        "Prodigy",
        ADAM | PRODIGY | {"learning_rate": 2, "beta_3": 0.8, "bias_correction": True},
        "prodigyopt.Prodigy",
        TORCH_ADAM | PRODIGY | {"lr": 2, "beta3": 0.8, "use_bias_correction": True},
    ),
    "soap": ("SOAP", {}, "pytorch_optimizer.SOAP", {"weight_decay": 0}),
    "muon": (
        "Muon",
        {},
        "torch.optim.Muon",
        {"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"},
    ),
}


def shapes_of(name):
    # PyTorch's Muon takes matrices only.
    return ((7, 4), (3, 6)) if name == "muon" else trajectories.SHAPES


def record(name):
    import torch

    module, _, kind = CASES[name][2].rpartition(".")
    weights = [torch.tensor(w, requires_grad=True) for w in trajectories.start(shapes_of(name))]
    optimizer = getattr(importlib.import_module(module), kind)(weights, **CASES[name][3])
    if module == "schedulefree":
        optimizer.train()

    def step(grads, _, t):
        for w, g in zip(weights, grads, strict=True):
            w.grad = torch.tensor(g)
        optimizer.step()
        return [w.detach().numpy().copy() for w in weights]

    arrays = {name: trajectories.follow(step, shapes_of(name))}
    if module == "schedulefree":
        optimizer.eval()
        arrays[f"{name}-average"] = np.concatenate([w.detach().numpy().ravel() for w in weights])
    return arrays


if __name__ == "__main__":
    paths = {key: x.astype("float32") for name in CASES for key, x in record(name).items()}
    np.savez_compressed(trajectories.RECORDED, **paths)
