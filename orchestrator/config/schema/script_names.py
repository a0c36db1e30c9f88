"""Says what the names in a script's config stand for, and why some are refused."""

import re
from fnmatch import fnmatchcase

from orchestrator.config.dotted_keys import is_within

_OWNED_VARIABLES = {
    "*_VISIBLE_DEVICES CUDA_DEVICE_ORDER ACCELERATE_USE_CPU ACCELERATE_TORCH_DEVICE": "Use resources.gpus",
    "RANK LOCAL_RANK GROUP_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT "
    "ACCELERATE_USE_FSDP ACCELERATE_USE_DEEPSPEED": "Use resources.workers",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "Use training.batch_size",
    "OMP_NUM_THREADS MKL_NUM_THREADS": "Use resources.cpus",
    "USE_HUB_KERNELS": "Use model.kernels",
    "RAY_ADDRESS": "Use ray.address",
    "MLFLOW_TRACKING_URI MLFLOW_EXPERIMENT_NAME MLFLOW_EXPERIMENT_ID MLFLOW_RUN_ID": "Use the mlflow section",
}
# Under any other section, as in `backbone.lr`, a rate of zero may freeze weights and so change memory.
_ARGUMENT = re.compile(r"script\.(?:args|env)\.\+*(?:(?:train|trainer|training|optim|optimizer)\.)?([\w-]+)")
_USUAL_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "warmup_ratio": "warmup_steps",
    "random_seed": "seed",
}


def trainer_name(key: str) -> str | None:
    """Returns the name that Trainer would have for a script's argument or variable, if it has one."""
    name = found[1].lower().replace("-", "_") if (found := _ARGUMENT.fullmatch(key)) else None
    return name and _USUAL_NAMES.get(name, name)


def to_the_script(name: str) -> str:
    """Says how a value of this name reaches a script."""
    variable = re.sub(r"\W", "_", name).upper()
    return f"Use script.args.{name} for its command line, or script.env.{variable} for its environment"


def script_refusal(outer: str, name: str) -> str | None:
    """Says why the key `name` under `outer` cannot be set for a script, if it cannot."""
    if (outer == "model" and name != "kernels") or (outer == "data" and name != "files"):
        fix = to_the_script("NAME" if name == "name" else name)
        return f"a script loads its own {outer}, so nothing would read this. {fix}"
    if is_within(outer, "script.args") and not re.fullmatch(r"[^\s=.-][^\s=.]*(\.[^\s=.]+)*", name):
        return "an argument's name has no spaces, = or leading dashes. To pass texts as they are, give a list"
    if outer != "script.env":
        return None
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        return "a variable's name has only letters, digits and underscores, and starts with no digit"
    for patterns, advice in _OWNED_VARIABLES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"the sweep owns this variable. {advice}"
    return None
