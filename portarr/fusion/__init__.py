"""Tracing array code into a graph, and the names that a backend's compiler builds on."""

from portarr.fusion.compiler import (
    NOT_MINE,
    Columns,
    Compiler,
    Launch,
    choose,
    exclusive,
    register_compiler,
)
from portarr.fusion.graph import Graph, Input, Node, Output, evaluate
from portarr.fusion.table import Stage, Table, TableCompiler, stages

__all__ = [
    "NOT_MINE",
    "Columns",
    "Compiler",
    "Graph",
    "Input",
    "Launch",
    "Node",
    "Output",
    "Stage",
    "Table",
    "TableCompiler",
    "choose",
    "evaluate",
    "exclusive",
    "register_compiler",
    "stages",
]
