"""Runs on the head node: reads configs, drives sweeps, and tracks and reports them.

The names in `__all__` are the Python API. Each is imported when it is first used.
"""

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from orchestrator.api.errors import ConfigError, SweepError
    from orchestrator.api.functions import load_sweep, run_sweep
    from orchestrator.api.result import Best, Sweep, Trial

__all__ = ["Best", "ConfigError", "Sweep", "SweepError", "Trial", "load_sweep", "run_sweep"]

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this returns.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from orchestrator.own_packages import import_trials

        import_trials()
        from orchestrator.api import errors, functions, result

        return (vars(functions) | vars(errors) | vars(result))[name]

    def __dir__() -> list[str]:
        return __all__
