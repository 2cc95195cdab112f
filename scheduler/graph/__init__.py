"""Nodes, graphs and functions, which are the values that every pass works on, and tools for them.

nodes, graph, attributes   the immutable values
definitions                what a model file holds, before it is checked
structure                  the Arg and Return ops, and constructors of checked nodes
order, traversal           the one order of nodes; readers, ancestors and pruning
editing, builder           changing a node's edges; adding nodes to a new or an old graph
outline                    turning a group of nodes into a function
"""
