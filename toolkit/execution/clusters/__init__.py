"""Starting dask workers, here or through a batch queue, and joining a running scheduler."""
