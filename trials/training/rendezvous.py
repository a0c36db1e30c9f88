"""Joins the workers of a data-parallel trial."""

import os
import socket
from datetime import timedelta

import psutil
import torch
from torch.distributed import TCPStore

from trials.batching.team import Team
from trials.spec import RankInfo, TrialSpec

# A rank may wait long for another's download. If they all hang, `recovery.stall_seconds` restarts them.
STORE_TIMEOUT = timedelta(days=7)


def join_team(spec: TrialSpec, rank_info: RankInfo) -> Team:
    # Gloo would take the address of the host's name, which other nodes often cannot reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == rank_info.own_host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    address, is_first = (rank_info.host, rank_info.port), rank_info.rank == 0
    # Without a socket of ours, the store would listen on every interface.
    listener = socket.create_server(address).detach() if is_first else None
    store = TCPStore(*address, spec.workers, is_first, STORE_TIMEOUT, master_listen_fd=listener)
    device = torch.device("cuda", 0) if spec.gpus and torch.cuda.is_available() else torch.device("cpu")
    return Team(rank_info.rank, spec.workers, store, device)
