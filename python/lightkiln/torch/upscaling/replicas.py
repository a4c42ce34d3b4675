"""Keeping one model on several ranks.

Rank 0 alone runs the optimiser, and sends out the parameters. SOAP's eigenvectors are so
ill-conditioned that ranks which each ran it would part ways if their CPUs rounded differently.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from lightkiln.ranks import Ranks


@dataclass(frozen=True)
class Replicas:
    parameters: list[Tensor]
    ranks: Ranks
    group: "distributed.ProcessGroup | None"

    def average(self, gradient: Tensor) -> None:
        """In place, after giving each rank's a length of 1, so that no window outweighs others.
        If any rank's length is not finite, the result is NaN."""
        if self.group is None:
            return
        if self.ranks.size > 1:
            length = torch.linalg.vector_norm(gradient)
            gradient.div_(self.ranks.size * length.clamp(min=1e-30)).add_(0 * length)
        with self.ranks.exchanging():
            distributed.all_reduce(gradient, group=self.group)

    @torch.no_grad()
    def follow_leader(self) -> None:
        if self.group is None:
            return
        values = torch.cat([parameter.flatten() for parameter in self.parameters])
        with self.ranks.exchanging():
            distributed.broadcast(values, 0, self.group)
        parts = values.split_with_sizes([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))


@contextmanager
def replicated(model: torch.nn.Module, ranks: Ranks) -> Iterator[Replicas]:
    """Over NCCL if each rank has a GPU to itself, which NCCL requires, or else over gloo."""
    parameters: list[Tensor] = list(model.parameters())
    device = parameters[0].device
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    over_nccl = ranks.group is not None and len(set(ranks.gather(gpu)) - {None}) == ranks.size
    group = distributed.new_group(backend="nccl") if over_nccl else ranks.group
    replicas = Replicas(parameters, ranks, group)
    replicas.follow_leader()
    yield replicas
    if over_nccl:  # not after an error, when it would wait for ranks that are waiting for this one
        torch.cuda.synchronize(device)
        distributed.destroy_process_group(group)
