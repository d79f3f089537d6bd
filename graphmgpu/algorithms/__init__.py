"""One module per operation, each turning a plan into placed dask tasks. Private."""
