"""Where trials run: here, in local processes or on Dask."""
