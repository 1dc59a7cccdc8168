"""Records the trajectories of the references that the tests don't install.

pip install torch==2.13.0 schedulefree==1.4.1 prodigyopt==1.1.2 pytorch-optimizer==4.1.2 \\
    adabelief-pytorch==0.2.1 torch-adopt==0.1.0 muon-optimizer==0.1.0 precondition-opt==0.3.0
cd tests && python -m support.record
"""

import importlib

import numpy as np

from . import trajectories

ADAM = {"learning_rate": 0.02, "beta_1": 0.7, "beta_2": 0.9, "epsilon": 1e-3}
TORCH_ADAM = {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3}
BELIEF = {"rectify": False, "print_change_log": False}
# Its authors apply momentum after the preconditioner, and kopt before, so they meet without it.
SHAMPOO = {"learning_rate": 0.01, "beta_1": 0, "precondition_frequency": 1}
WIDE = ((7, 4), (3, 6), (5,))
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
    "prodigy-no-momentum": (
        "Prodigy",
        ADAM | PRODIGY | {"learning_rate": 1, "beta_1": 0},
        "prodigyopt.Prodigy",
        TORCH_ADAM | PRODIGY | {"lr": 1, "betas": (0, 0.9)},
    ),
    "prodigy-unusual": (
        "Prodigy",
        ADAM | PRODIGY | {"learning_rate": 2, "beta_3": 0.8, "bias_correction": True},
        "prodigyopt.Prodigy",
        TORCH_ADAM | PRODIGY | {"lr": 2, "beta3": 0.8, "use_bias_correction": True},
    ),
    "adabelief": ("AdaBelief", {}, "adabelief_pytorch.AdaBelief", BELIEF),
    "adabelief-unusual": ("AdaBelief", ADAM, "adabelief_pytorch.AdaBelief", TORCH_ADAM | BELIEF),
    "adopt": ("ADOPT", {}, "adopt.ADOPT", {}),
    "adopt-unusual": ("ADOPT", ADAM, "adopt.ADOPT", TORCH_ADAM),
    "adan": ("Adan", {}, "pytorch_optimizer.Adan", {}),
    "adan-unusual": (
        "Adan",
        ADAM | {"beta_3": 0.8, "weight_decay": 0.3},
        "pytorch_optimizer.Adan",
        TORCH_ADAM | {"betas": (0.7, 0.9, 0.8), "weight_decay": 0.3},
    ),
    "lookahead": ("Lookahead", {}, "pytorch_optimizer.Lookahead", {}),
    "lookahead-unusual": (
        "Lookahead",
        {"sync_period": 3, "slow_step_size": 0.8},
        "pytorch_optimizer.Lookahead",
        {"k": 3, "alpha": 0.8},
    ),
    "shampoo": ("Shampoo", SHAMPOO | {"beta_2": 0.999, "matrix_epsilon": 1e-3}, None, {}),
    "shampoo-unusual": ("Shampoo", SHAMPOO | {"beta_2": 0.8, "matrix_epsilon": 0.05}, None, {}),
    "muon-authors": (
        "Muon",
        {"learning_rate": 0.02, "rms_rate": None},
        "muon.SingleDeviceMuon",
        {},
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
    # The others' Muon takes matrices only, and the authors' takes them as outputs × inputs.
    if name == "muon-authors":
        return ((5, 5), (4, 4))
    return {"Muon": WIDE[:2], "Shampoo": WIDE}.get(CASES[name][0], trajectories.SHAPES)


def record_shampoo(name):
    import jax
    from precondition import distributed_shampoo as authors

    # It was written for a JAX that had these names.
    for old in ("map", "flatten", "unflatten", "leaves"):
        setattr(jax, f"tree_{old}", getattr(jax.tree, old))
    settings = CASES[name][1]
    transform = authors.distributed_shampoo(
        # Their RMSprop grafting doesn't debias, so the rate does.
        lambda step: settings["learning_rate"] * (1 - settings["beta_2"] ** (step + 1.0)) ** 0.5,
        block_size=256,
        beta1=0.0,
        beta2=settings["beta_2"],
        matrix_epsilon=settings["matrix_epsilon"],
        start_preconditioning_step=0,
        best_effort_shape_interpretation=False,
        graft_type=authors.GraftingType.RMSPROP,
        skip_preconditioning_rank_lt=2,
        eigh=True,
    )
    state, update = transform.init(trajectories.start(shapes_of(name))), jax.jit(transform.update)
    # They start the factors at ε, besides adding it later. kopt starts them at 0.
    empty = [x._replace(statistics=[0 * factor for factor in x.statistics]) for x in state.stats]
    state = state._replace(stats=empty)

    def step(grads, weights, t):
        nonlocal state
        updates, state = update(grads, state, weights)
        return [w + np.asarray(u) for w, u in zip(weights, updates, strict=True)]

    return {name: trajectories.follow(step, shapes_of(name))}


def record_prodigy_with_groups():
    import prodigyopt
    import torch

    weights = [torch.tensor(w, requires_grad=True) for w in trajectories.start(WIDE)]
    own = [{}, {"weight_decay": 0.3, "eps": 0.1}, {"lr": 0.0}]
    groups = [{"params": [w], **settings} for w, settings in zip(weights, own, strict=True)]
    optimizer = prodigyopt.Prodigy(groups, d0=0.01)
    return {"prodigy-groups": trajectories.follow(torch_step(optimizer, weights), WIDE)}


def torch_step(optimizer, weights):
    def step(grads, _, t):
        for w, g in zip(weights, grads, strict=True):
            w.grad = w.new_tensor(g)
        optimizer.step()
        return [w.detach().numpy().copy() for w in weights]

    return step


def record(name):
    if name.startswith("shampoo"):
        return record_shampoo(name)
    import torch

    module, _, kind = CASES[name][2].rpartition(".")
    weights = [torch.tensor(w, requires_grad=True) for w in trajectories.start(shapes_of(name))]
    first = torch.optim.Adam(weights) if kind == "Lookahead" else weights
    optimizer = getattr(importlib.import_module(module), kind)(first, **CASES[name][3])
    if module == "schedulefree":
        optimizer.train()

    arrays = {name: trajectories.follow(torch_step(optimizer, weights), shapes_of(name))}
    if module == "schedulefree":
        optimizer.eval()
        arrays[f"{name}-average"] = np.concatenate([w.detach().numpy().ravel() for w in weights])
    return arrays


if __name__ == "__main__":
    found = [*map(record, CASES), record_prodigy_with_groups()]
    paths = {key: x.astype("float32") for arrays in found for key, x in arrays.items()}
    np.savez_compressed(trajectories.RECORDED, **paths)
