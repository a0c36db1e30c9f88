"""Plays sweeps through a pool of GPUs, with made-up trials and a made-up clock."""

import random
from collections import deque
from dataclasses import dataclass

import pytest

from orchestrator.cluster.placement.gpu import Request, shares
from orchestrator.cluster.placement.pool import GpuPool, most_trials_per_gpu
from orchestrator.cluster.placement.throughput import EXPIRY_SECONDS, MAX_TRIALS
from orchestrator.cluster.resources import Tier
from trials.records import Ended, Usage

TIER = Tier("resources", cpus=1, gpus=1, accelerator=None, limit_bytes=None)
GPU_BYTES, TICK = 1000, 0.5


@dataclass
class Job:
    setting: str | None = "small"
    work: float = 30  # seconds alone
    busy: float = 0.25
    memory: int = 50
    later_memory: int = 0  # It needs this much for its last third.
    host: int = 1
    speed: float = 100
    done: float = 0
    share: float = 0  # that its process keeps to
    age: float = 0
    began: float | None = None
    ended: float | None = None
    requeues: int = 0


class Sweep:
    def __init__(self, jobs, gpus=1, cpus=64, host=1000, thrash=0.0, noise=0.0, seed=0):
        self.pool, self.jobs, self.queue, self.running = GpuPool(), jobs, deque(jobs), {}
        self.pool.nodes = {"node": {"CPU": cpus, "GPU": gpus, "memory": host}}
        self.gpus = [self.pool.add_gpu("node", str(number), {}) for number in range(gpus)]
        self.now, self.counts, self.waiting = 0.0, [], {}
        self._thrash, self._noise, self._rng = thrash, noise, random.Random(seed)

    def run(self):
        while self.queue or self.waiting or self.running:
            assert self.now < 20_000, "a trial is starved"
            self._start()
            for gpu in self.gpus:
                assert sum(self.running[each].share for each in gpu.trials) <= 1 + 1e-6
                for request in list(gpu.trials):
                    self._advance(request, self.running[request])
            assert len(self.running) <= self.pool.nodes["node"]["CPU"]
            self.counts.append(max(len(gpu.trials) for gpu in self.gpus))
            self.now += TICK
        return self

    def _start(self):
        while True:
            for request in self.pool.schedule():
                job = self.running[request] = self.waiting.pop(request)
                job.share, job.age, job.began = request.share, 0, job.began or self.now
            if not (self.queue and self.pool.has_open_place(TIER)):
                return
            job = self.queue.popleft()
            self.pool.waiting.append(request := Request(TIER, job.setting))
            self.waiting[request] = job

    def _advance(self, request, job):
        job.age += TICK
        if job.age <= 1:  # It is building its Trainer.
            return None
        job.share = request.share
        memory = max(job.memory, job.later_memory * (job.done > job.work * 2 / 3))
        if job.share < 1 and memory > job.share * GPU_BYTES + 1e-3:
            return self._end(request, job, Ended("failed", "outgrown", "share"))
        if request.is_paused:
            return self._end(request, job, Ended("interrupted"))
        together = [self.running[each] for each in request.gpu.trials if self.running[each].age > 1]
        pace = min(1, 1 / sum(each.busy for each in together)) * (1 - self._thrash) ** (len(together) - 1)
        job.done += pace * TICK
        examples = pace * job.speed * self._rng.gauss(1, self._noise)
        self.pool.on_usage(
            request, Usage(job.share, GPU_BYTES, memory, job.host, 5, examples, TICK), self.now
        )
        return self._end(request, job, Ended("completed")) if job.done >= job.work else None

    def _end(self, request, job, ended):
        if self.pool.on_ended(request, ended).fault == "share":
            job.requeues += 1
            self.queue.appendleft(job)
        else:
            job.ended = self.now
        request.gpu.remove(request)
        del self.running[request]


def many(count=16, **fields):
    return [Job(**fields) for _ in range(count)]


@pytest.mark.parametrize(("busy", "places"), [(1, 1), (0.5, 2), (0.25, 4), (0.01, MAX_TRIALS)])
def test_a_gpu_gets_as_many_trials_as_raise_its_throughput(busy, places):
    sweep = Sweep(many(40, busy=busy)).run()
    assert sweep.gpus[0].throughput.places == places
    assert max(sweep.counts) == min(places + 1, MAX_TRIALS)
    assert sweep.now < 1.3 * 40 * 30 / places
    assert not any(job.requeues for job in sweep.jobs)


def test_settings_of_different_speeds_are_not_taken_for_a_rise_or_a_fall():
    jobs = [Job(f"setting {at % 5}", busy=1, speed=10 ** (at % 5)) for at in range(20)]
    sweep = Sweep(jobs).run()
    assert max(sweep.counts) == 2
    assert not any(job.requeues for job in jobs)


def test_a_trial_that_lowers_the_throughput_is_paused_and_not_tried_again_for_long():
    sweep = Sweep(many(4, busy=1, work=100), thrash=0.3).run()
    assert [job.requeues for job in sweep.jobs] == [0, 1, 0, 0]
    assert sweep.counts.count(2) * TICK < 6


def test_a_gpu_backs_off_when_its_trials_become_heavy_and_fills_again_when_they_are_light():
    heavy = many(12, setting="heavy", busy=1, work=100)
    sweep = Sweep([*many(12), *heavy, *many(200)]).run()
    assert sweep.counts[int(heavy[-3].began / TICK) + 20] <= 2
    assert sweep.now > heavy[-1].ended + EXPIRY_SECONDS
    assert sweep.gpus[0].throughput.places == 4


@pytest.mark.parametrize(("node", "memory"), [({"cpus": 4}, 50), ({}, 240)], ids=["cpus", "memory"])
def test_a_gpu_backs_off_too_where_it_could_not_have_had_more_trials(node, memory):
    heavy = many(12, setting="heavy", busy=1, work=100, memory=memory)
    sweep = Sweep([*many(12, memory=memory), *heavy], **node).run()
    assert (max(sweep.counts), sweep.counts[int(heavy[6].began / TICK) + 100]) == (4, 1)


def test_a_trial_that_is_left_alone_gets_the_whole_gpu():
    last = Job("last", work=300, later_memory=900)
    Sweep([*many(12), last]).run()
    assert (last.share, last.requeues) == (1, 0)


def test_a_gpus_time_is_divided_among_the_trials_that_have_begun():
    gpu = GpuPool().add_gpu("node", "0", {})
    gpu.trials = [Request(TIER, "a", gpu, share, has_begun=True) for share in (0.1, 0.3)]
    gpu.trials.append(Request(TIER, "a", gpu, 0.5))
    assert [gpu.part_of(each) for each in gpu.trials[:2]] == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize(
    ("job", "node", "most"), [({"memory": 300}, {}, 3), ({}, {"cpus": 2}, 2), ({"host": 300}, {}, 3)]
)
def test_memory_and_cpus_bound_the_sharing(job, node, most):
    assert max(Sweep(many(busy=0.01, **job), **node).run().counts) == most


def test_one_trial_a_gpu_runs_whatever_it_needs_of_the_host():
    sweep = Sweep(many(4, host=5000), gpus=2).run()
    assert (max(sweep.counts), sweep.jobs[1].began <= 1) == (1, True)


@pytest.mark.parametrize("large", [Job("large", memory=1000), Job(None)], ids=["large", "test job"])
def test_what_needs_a_whole_gpu_waits_only_for_one_gpus_trials(large):
    small = [Job(work=20 + at % 7 * 3) for at in range(200)]
    sweep = Sweep([*small[:30], large, *small[30:]], gpus=2).run()
    assert large.ended < small[29].ended + 2 * 40 + large.work < sweep.now / 2
    assert any(large.ended - large.work < job.began < large.ended for job in small)


def test_a_trial_that_outgrows_its_share_gets_a_larger_one_and_so_do_its_settings_later_trials():
    jobs = [*many(8), *many(8, setting="grows", later_memory=450)]
    Sweep(jobs).run()
    assert jobs[8].requeues == 1
    assert not any(job.requeues for job in [*jobs[:8], *jobs[-3:]])


def test_a_kill_for_host_memory_is_the_trials_own_only_where_no_gpu_is_shared():
    pool, killed = GpuPool(), Ended("failed", "killed", "memory")
    pool.nodes = {"node": {"CPU": 8, "GPU": 2, "memory": 1000}}
    gpu = pool.add_gpu("node", "0", {})
    gpu.throughput.places, gpu.memory_bytes = 2, GPU_BYTES
    gpu.needs.measure("a", gpu.needs.of("a")._replace(device_bytes=10))
    pool.waiting += [Request(TIER, "a"), Request(TIER, "a")]
    first, second = pool.schedule()
    assert pool.on_ended(second, killed).fault == "share"
    gpu.remove(second)
    pool.waiting.append(again := Request(TIER, "a"))
    assert pool.schedule() == []
    gpu.remove(first)
    assert (pool.schedule(), again.share) == ([again], 1)
    assert pool.on_ended(again, killed) == killed
    of_a_higher_tier = Request(TIER, None, gpu, has_shared_node=True)
    assert pool.on_ended(of_a_higher_tier, killed).fault == "share"
    assert gpu.needs.of(None).host_bytes == float("inf")


def test_a_higher_tier_gets_only_its_own_kind_of_gpu_and_no_node_more_gpus_than_cpus():
    pool, large = GpuPool(), Tier("tier", 1, 1, "A100", None)
    pool.nodes = {"t4": {"CPU": 1, "GPU": 4}, "a100": {"CPU": 8, "GPU": 1, "accelerator_type:A100": 1}}
    pool.add_gpu("t4", "0", {})
    pool.waiting.append(request := Request(large, None))
    assert (pool.schedule(), pool.unplaced) == ([], [request])
    assert pool.full_nodes(large) == pool.full_nodes(TIER) == ["t4"]
    gpu = pool.add_gpu("a100", "0", {})
    assert (pool.schedule(), request.gpu) == ([request], gpu)


@pytest.mark.parametrize("seed", range(60))
def test_any_sweep_ends_and_never_has_more_shares_than_memory(seed):
    rng = random.Random(seed)
    kinds = [
        {
            "setting": f"setting {at}" if at else None,
            "busy": rng.choice([0.05, 0.3, 1]),
            "memory": rng.choice([5, 100, 400, 1000]),
            "later_memory": rng.choice([0, 0, 300, 1000]),
            "host": rng.choice([1, 300, 2000]),
        }
        for at in range(rng.randint(2, 6))
    ]
    jobs = [Job(work=rng.uniform(1, 40), **rng.choice(kinds)) for _ in range(30)]
    node = {"gpus": rng.randint(1, 3), "cpus": rng.choice([2, 5, 64])}
    Sweep(jobs, **node, thrash=rng.choice([0, 0.2]), noise=0.1, seed=seed).run()
    assert all(job.ended for job in jobs)


def test_shares_cover_the_needs_and_leave_room_for_vacant_places():
    assert shares([0.1], places=4) == pytest.approx([0.25])
    assert shares([0.4], places=4) == pytest.approx([0.5])
    assert shares([0.1, 0.7], places=4) == pytest.approx([0.125, 0.875])
    assert shares([1], places=4) == [1]


@pytest.mark.parametrize(
    ("need", "cpus", "most"), [(0.01, 64, MAX_TRIALS), (0.3, 64, 3), (0.01, 5, 2), (1, 1, 1)]
)
def test_a_plan_expects_what_fits(need, cpus, most):
    assert most_trials_per_gpu(need, TIER, [{"CPU": 4}, {"CPU": cpus, "GPU": 2}]) == most
