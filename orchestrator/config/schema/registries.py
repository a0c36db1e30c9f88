"""Lists the samplers and schedulers that a config can name. The layers above import them by these paths."""

SAMPLERS = {
    "grid": "orchestrator.search.samplers.grid:GridSampler",
    "random": "orchestrator.search.samplers.random:RandomSampler",
    "tpe": "orchestrator.search.samplers.tpe:TpeSampler",
    "gp": "orchestrator.search.samplers.gp:GpSampler",
}
SCHEDULERS = {
    "none": "orchestrator.schedulers.fifo:FifoScheduler",
    "asha": "orchestrator.schedulers.asha:AshaScheduler",
    "forecast": "orchestrator.schedulers.forecast:ForecastScheduler",
    "median": "orchestrator.schedulers.median:MedianScheduler",
    "pbt": "orchestrator.schedulers.pbt:PbtScheduler",
}
