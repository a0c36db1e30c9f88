from orchestrator.own_packages import put_own_first
from orchestrator.teardown import run_and_exit


def _main() -> None:
    put_own_first()
    from orchestrator.cli.app import app

    app(prog_name="python -m orchestrator")


if __name__ == "__main__":
    run_and_exit(_main)
