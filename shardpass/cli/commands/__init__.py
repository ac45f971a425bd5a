"""The subcommands of `shardpass`. Each module has a docstring, `add_arguments` and `run`."""
