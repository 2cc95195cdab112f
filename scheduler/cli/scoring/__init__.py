"""The work of `trioflow predict`, between the tables and the runtime.

rowwise   a function as one from rows to columns, and what its graph says about batches
batches   a table's rows as batches of inputs
checks    whether a row's answer depends on its batch, and which row and column made a call fail
output    the results, gathered and written on a thread
job       the loop over `map`
"""
