"""The app's own server: llhttp for HTTP/1.1 and h2 for HTTP/2, on the same ports.

A general ASGI server for trio spends longer on a request than a small model does, and as long to
refuse one as to answer it. Nor can it send a gRPC error in the form that clients retry.
"""
