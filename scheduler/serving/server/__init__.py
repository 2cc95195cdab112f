"""The app's own server: llhttp for HTTP/1.1 and Hypercorn for HTTP/2, on the same ports.

Hypercorn's whole trio worker spends longer on a request than a small model does, and as long to
refuse one as to answer it. It also lets one connection's exception end every other.
"""
