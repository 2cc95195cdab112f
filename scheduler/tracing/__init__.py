"""NumPy code to graphs.

A traced function runs once on `Tracer`s, which add nodes to the current `TraceScope` in place of
computing. `lowering` says which nodes each NumPy call stands for, and is loaded at the first trace.
`captures` finds what else the function reads, so that each call can check that the trace fits.
"""
