"""Show that a function treats rows apart, so that calls of it may be joined into a batch.

It is abstract interpretation. Each value gets a layout, and whatever no rule covers is mixed.
Shapes are inferred beside the layouts for two sizes of batch, the probes. The rules keep every size
either constant or proportional to the batch's, so what holds for both probes holds for any size.

values     the layouts, and a node's application to its abstract inputs
rules      the table of ops
axes       the rules of ops that leave some axes alone
layouts    the rules of ops that make rows, or rearrange them
sizes      the rules of arithmetic on the batch's size
analysis   the walk through a graph, its calls and its loops
"""
