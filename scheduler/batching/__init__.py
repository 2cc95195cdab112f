"""Batching: concurrent calls of one function are joined along their first axis, and run once.

settings   what the user chooses
recipes    whether a call may be joined with others, and how
queues     when a batch starts
batcher    a call's way through a batch
"""
