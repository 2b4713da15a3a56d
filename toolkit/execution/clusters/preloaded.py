"""Imported once on each node, by the process that its workers are forked from."""

import gc
import importlib

# Frozen objects are never collected, so their pages stay shared among the workers.
gc.disable()
for _module in ("clusters.servers", "tasks", "workers"):
    importlib.import_module(f"mizzle.execution.{_module}")
gc.freeze()
gc.enable()
