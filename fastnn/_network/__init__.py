"""`Network`: the front end that lowers settings and layers to a graph, and trains that."""

from fastnn._network.network import Network

__all__ = ["Network"]
