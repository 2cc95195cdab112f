"""NumPy code to graphs.

A traced function runs on `Tracer`s, which add nodes to the current scope in place of computing.
`lowering` says which nodes each NumPy call stands for, and is loaded at the first trace.
`traversal` finds what else the function reads, so that a guard can check that a trace fits a call.
"""
