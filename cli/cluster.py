"""A run file's [cluster] table."""

import contextlib
from typing import TYPE_CHECKING, ClassVar

from pydantic import ConfigDict

from mizzle.execution.clusters.opening import open_cluster
from mizzle.execution.clusters.settings import ClusterSettings

if TYPE_CHECKING:
    from distributed import Client


class ClusterTable(ClusterSettings):
    model_config = ConfigDict(title="[cluster]")

    path_keys: ClassVar[tuple[str, ...]] = tuple(
        f"cluster.{key}" for key in ("logs", "scheduler_file", "tls_ca_file", "tls_cert", "tls_key")
    )

    def open(self, device: str = "cpu") -> "contextlib.AbstractContextManager[Client | None]":
        """A client for the length of a block, or None if the table says nothing."""
        return open_cluster(self, device) if self.model_fields_set else contextlib.nullcontext()
