"""One backend for each kind of device but the plain CPU. `compiler.backend` says what one does."""
