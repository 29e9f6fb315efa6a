"""The parts of `make_graphed_callables`."""
