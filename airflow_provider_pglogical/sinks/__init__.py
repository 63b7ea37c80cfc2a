"""One package per kind of sink, with its `access` and its writer. `config.sinks` declares them."""
