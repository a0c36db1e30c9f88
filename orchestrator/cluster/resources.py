"""Works out what each trial requests of the cluster, and how many such requests its nodes can meet."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.config.schema.sections import ResourcesConfig
from trials.errors import SettingError
from trials.units import parse_bytes

Node = Mapping[str, float]  # Ray's resources

# Ray marks a node's type of GPU with one unit of a resource, of which each request takes a small share.
ACCELERATOR_SHARE = 0.001
ROUNDING = 1e-6
SIMILAR_RAM = 0.95  # Ray counts what was free at a node's start, which differs a little between equal nodes.


@dataclass(frozen=True)
class Tier:
    key: str  # where the config asks for it
    cpus: float
    gpus: float
    accelerator: str | None
    limit_bytes: int | None

    @property
    def bundle(self) -> dict[str, float]:
        """Returns one worker's resources."""
        bundle = {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})
        return bundle | (
            {f"accelerator_type:{self.accelerator}": ACCELERATOR_SHARE} if self.accelerator else {}
        )

    def workers_on(self, node: Node) -> int:
        counts = [math.floor(node.get(name, 0) / amount + ROUNDING) for name, amount in self.bundle.items()]
        if self.gpus:  # A share cannot span two GPUs.
            counts.append(int(node.get("GPU", 0)) * math.floor(1 / self.gpus + ROUNDING))
        return min(counts)


def resolve_tiers(resources: ResourcesConfig, limit_bytes: int | None, nodes: Sequence[Node]) -> list[Tier]:
    gpus = resources.gpus
    if gpus is None or isinstance(gpus, str):  # Under `auto` too, a trial runs as it would on a whole GPU.
        gpus = float(any(node.get("GPU") for node in nodes))
    tiers = [Tier("resources", resources.cpus, gpus, resources.accelerator, limit_bytes)]
    for index, each in enumerate(resources.tiers):
        cpus = each.cpus or tiers[-1].cpus
        gpus = tiers[-1].gpus if each.gpus is None else each.gpus
        limit = parse_bytes(each.memory_limit) if each.memory_limit else None
        tiers.append(Tier(f"resources.tiers[{index}]", cpus, gpus, each.accelerator, limit))
    return tiers


def trials_at_once(tier: Tier, workers: int, nodes: Sequence[Node]) -> int:
    return sum(map(tier.workers_on, nodes)) // workers


def has_one_kind_of_device(
    tier: Tier,
    nodes: Mapping[str, Node],
    on_demand: Sequence[Node],
    gpu_kinds: Callable[[Collection[str]], set[str] | None],
) -> bool:
    """Returns whether a tier's trials have the same memory wherever they land. In doubt it returns False.

    Ray gives A100s of 40 and of 80 GB one name, so `gpu_kinds` asks the nodes, which it takes by their ids.
    """
    if not tier.gpus and tier.limit_bytes:
        return True
    able = {key: node for key, node in nodes.items() if tier.workers_on(node)}
    if not able or any(map(tier.workers_on, on_demand)):  # A node that is not there yet cannot be asked.
        return False
    if not tier.gpus:
        sizes = [node.get("memory", 0) for node in able.values()]
        return min(sizes) >= SIMILAR_RAM * max(sizes)
    return sum(node["GPU"] for node in able.values()) == 1 or len(gpu_kinds(able) or ()) == 1


def refuse_impossible(tiers: Sequence[Tier], workers: int, nodes: Sequence[Node]) -> None:
    """Refuses a request that `nodes` cannot meet, because Ray would leave its trial pending for ever."""
    for tier in tiers:
        if trials_at_once(tier, workers, nodes):
            continue
        asked = _described(tier.bundle)
        if capacity := trials_at_once(tier, 1, nodes):
            raise SettingError(
                "resources.workers",
                f"a trial needs {workers} workers with {asked} each, but the cluster has room for "
                f"{capacity}. Lower it to {capacity}, or add nodes",
            )
        offered = "; ".join(dict.fromkeys(map(_described, nodes)))
        advice = "Ask for less, or add such a node"
        raise SettingError(tier.key, f"no node has {asked}. The cluster's nodes have: {offered}. {advice}")


def _described(resources: Node) -> str:
    amounts = [f"{resources[name]:g} {name}" for name in ("CPU", "GPU") if resources.get(name)]
    kinds = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    return " and ".join(amounts or ["no CPU"]) + "".join(f" ({kind})" for kind in kinds)
