"""ropekit's benchmark, beside the memory ceiling and the peers: `python -m bench --help`."""
