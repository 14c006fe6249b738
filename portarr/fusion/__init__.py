"""Tracing array code into a graph, and the names that a backend's compiler builds on."""

from portarr.fusion.compiler import Columns, Compiler, Launch, register_compiler
from portarr.fusion.graph import Graph, Input, Node, Output, evaluate

__all__ = [
    "Columns",
    "Compiler",
    "Graph",
    "Input",
    "Launch",
    "Node",
    "Output",
    "evaluate",
    "register_compiler",
]
