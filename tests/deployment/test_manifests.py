"""The manifests fit Kubernetes' schemas, KubeRay's rules, this project's commands and its Dockerfile."""

import functools
import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml  # Kubernetes reads YAML 1.1, as this does.

from orchestrator.api.commands import Status
from orchestrator.cli.app import app
from orchestrator.config.loader import load_config

HERE, REPOSITORY = Path(__file__).parent, Path(__file__).parents[2]
MANIFESTS = {"RayJob": "configs/kuberay/rayjob.yaml", "CronJob": "configs/schedules/cronjob.yaml"}
KUBERNETES_VERSIONS = ("1.31", "1.37")  # podFailurePolicy is stable from the first.
DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()
COPIES = [line.split() for line in re.findall(r"^COPY (?:--\S+ )*(.*)", DOCKERFILE, re.MULTILINE)]
SECONDS_TO_STOP = RAYS_DRAIN = 30


def read(path):
    return json.loads(json.dumps(yaml.safe_load((REPOSITORY / path).read_text())))  # It copies each alias.


@functools.cache
def definitions(version):
    folder = files("kubernetes_validate") / "kubernetes-json-schema" / f"v{version}.0-local-strict"
    return json.loads((folder / "_definitions.json").read_text())["$defs"]


def schema_errors(manifest, version=KUBERNETES_VERSIONS[-1]):
    is_rays = manifest["kind"] == "RayJob"
    schema = read(HERE / "rayjob_schema.yaml") if is_rays else {"$ref": "#/$defs/io.k8s.api.batch.v1.CronJob"}
    validator = jsonschema.Draft202012Validator(schema | {"$defs": definitions(version)})
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(manifest)]


def pods(manifest):
    """Returns the pods' specs, and first that of the driver."""
    spec = manifest["spec"]
    if manifest["kind"] == "CronJob":
        return [spec["jobTemplate"]["spec"]["template"]["spec"]]
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    return [*(group["template"]["spec"] for group in groups), spec["submitterPodTemplate"]["spec"]]


def variables(pod):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in pod["containers"][0]["env"]}


def authentication_faults(rayjob):
    """Ray asks for a token by default. KubeRay makes, sends and hands out one only under authOptions."""
    cluster, faults = rayjob["spec"]["rayClusterSpec"], []
    if cluster.get("authOptions", {}).get("mode") != "token":
        faults.append("the operator sends no token")
        if not all("RAY_AUTH_TOKEN" in variables(pod) for pod in pods(rayjob)[1:-1]):
            faults.append("wait-gcs-ready has no token")  # It gets a worker's env, but not its envFrom.
    if [int(part) for part in cluster.get("rayVersion", "0").split(".")] < [2, 52]:
        faults.append("authOptions needs a rayVersion of 2.52 or later")
    return faults


def arguments(manifest):
    """Returns the driver's command line from `-m` on."""
    spec = manifest["spec"]
    words = (
        shlex.split(spec["entrypoint"])
        if "entrypoint" in spec
        else pods(manifest)[0]["containers"][0]["args"]
    )
    return words[words.index("-m") :]


@pytest.fixture(params=MANIFESTS)
def manifest(request):
    return read(MANIFESTS[request.param])


@pytest.fixture
def rayjob():
    return read(MANIFESTS["RayJob"])


@pytest.mark.parametrize("version", KUBERNETES_VERSIONS)
def test_a_manifest_fits_its_schema(manifest, version):
    assert schema_errors(manifest, version) == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda manifest: manifest["spec"].update(backofLimit=1),
        lambda manifest: pods(manifest)[0].update(terminationGracePeriodSeconds="45"),
        lambda manifest: pods(manifest)[0]["containers"][0]["env"][0].update(valeu="x"),
        lambda manifest: pods(manifest)[-1]["containers"][0].pop("name"),
    ],
)
def test_the_schemas_refuse_an_unknown_field_a_wrong_type_and_a_missing_one(manifest, spoil):
    spoil(manifest)
    assert len(schema_errors(manifest)) == 1


def test_every_party_of_the_rayjob_has_the_token_as_they_had_not_in_the_first_release(rayjob):
    assert authentication_faults(rayjob) == []
    assert authentication_faults(read(HERE / "released_rayjob.yaml")) == [
        "the operator sends no token",
        "wait-gcs-ready has no token",
        "authOptions needs a rayVersion of 2.52 or later",
    ]


def test_the_rayjob_names_the_images_ray_and_keeps_trials_off_the_head(rayjob):
    cluster = rayjob["spec"]["rayClusterSpec"]
    assert "--constraint /src/constraints.txt" in DOCKERFILE
    assert f"ray=={cluster['rayVersion']}" in (REPOSITORY / "constraints.txt").read_text().splitlines()
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}


def test_the_command_parses_and_its_config_loads_from_the_image(manifest, monkeypatch):
    driver = pods(manifest)[0]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variables(driver)["MLFLOW_TRACKING_URI"])
    _, package, name, *words = arguments(manifest)
    given = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert package == "orchestrator" and ["configs", "/app"] in COPIES
    path = REPOSITORY / "configs" / Path(given["config"]).relative_to("/app")
    loaded = load_config(path, given["overrides"])
    config = loaded.config
    assert loaded.warnings == [] and config.mlflow.tracking_uri == "http://mlflow:5000"
    assert set(re.findall(r"\$\{(\w+)", path.read_text())) <= variables(driver).keys()
    for pod in filter(lambda pod: "volumes" in pod, pods(manifest)):
        assert {"name": "sweeps", "mountPath": str(config.output_dir)} in pod["containers"][0]["volumeMounts"]
        assert variables(pod)["HF_TOKEN"]["secretKeyRef"]["optional"]
    job = manifest["spec"].get("jobTemplate", manifest)["spec"]
    assert config.search.max_minutes * 60 < job["activeDeadlineSeconds"]
    assert "--allowed-hosts mlflow:5000" in (REPOSITORY / MANIFESTS[manifest["kind"]]).read_text()


def test_every_pod_runs_the_dockerfiles_image_as_its_user_and_mounts_only_its_own_volumes(manifest):
    for pod in pods(manifest):
        [container], user = pod["containers"], pod["securityContext"]
        assert f"--tag {container['image']} " in DOCKERFILE
        assert f"\nUSER {user['runAsUser']}:{user['fsGroup']}\n" in DOCKERFILE
        mounted = {each["name"] for each in container.get("volumeMounts", [])}
        assert mounted == {each["name"] for each in pod.get("volumes", [])}


def test_the_cronjob_has_shared_memory_and_time_to_stop_and_retries_only_what_may_pass():
    cronjob = read(MANIFESTS["CronJob"])
    [pod], policy = pods(cronjob), cronjob["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in pod["containers"][0]["volumeMounts"]
    assert pod["terminationGracePeriodSeconds"] > SECONDS_TO_STOP
    assert pod["restartPolicy"] == "Never"  # Kubernetes refuses the policy with any other.
    [codes] = [rule["onExitCodes"] for rule in policy["rules"] if rule["action"] == "FailJob"]
    assert codes["values"] == [Status.BAD_INPUT, Status.NO_MODEL, Status.LOCKED]
    assert codes["containerName"] == pod["containers"][0]["name"]


def pre_stop(rayjob):
    return pods(rayjob)[0]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def test_the_rayjobs_pods_outlast_a_stop(rayjob):
    head, worker, _ = pods(rayjob)
    waited = int(pre_stop(rayjob)[-1].removeprefix("TERM/"))
    assert min(waited, int(variables(head)["RAY_JOB_STOP_WAIT_TIME_S"])) > SECONDS_TO_STOP
    assert head["terminationGracePeriodSeconds"] > waited + RAYS_DRAIN
    assert worker["terminationGracePeriodSeconds"] > RAYS_DRAIN


SAVES_ON_SIGTERM = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("saved"), sys.exit(143)))
print(*sys.argv[1:], flush=True)
time.sleep(300)
"""


@pytest.mark.skipif(not Path("/sbin/start-stop-daemon").exists(), reason="needs Debian's dpkg")
def test_the_heads_hook_stops_the_entrypoints_driver_and_waits_for_it(rayjob, tmp_path):
    def here(line):
        line = line.replace("/tmp/driver.pid", f"{tmp_path}/pid").replace(
            "--chdir /app", f"--chdir {tmp_path}"
        )
        return line.replace("/usr/local/bin/python", sys.executable).replace("-m orchestrator", "driver.py")

    (tmp_path / "driver.py").write_text(SAVES_ON_SIGTERM)
    hook = here(shlex.join(pre_stop(rayjob)))
    subprocess.run(hook, shell=True, check=True)  # The pod may end before the job has begun.
    line = here(rayjob["spec"]["entrypoint"])
    with subprocess.Popen(f"{line}; exit $?", shell=True, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline().split() == arguments(rayjob)[2:]
        subprocess.run(hook, shell=True, check=True)
        assert (job.stdout.read(), job.wait()) == ("saved\n", 143)


@pytest.mark.slow
def test_the_files_that_the_dockerfile_copies_make_the_whole_wheel(tmp_path):
    allowed = re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(allowed) == sorted(source for *sources, _ in COPIES for source in sources)
    (tmp_path / "src").mkdir()
    for *sources, target in COPIES:
        for source in (REPOSITORY / each for each in sources):
            if source.is_dir():
                shutil.copytree(source, f"{tmp_path}{target}", ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, f"{tmp_path}{target}")
    source = tmp_path / "src"
    expected = {str(each.relative_to(source)) for each in source.glob("*/**/*") if each.is_file()}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", source]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        assert "orchestrator/__main__.py" in expected and expected <= set(wheel.namelist())
