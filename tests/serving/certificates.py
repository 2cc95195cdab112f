"""Throwaway keys and certificates, and the SSLConfig file that holds them."""

import json
import ssl

import trustme


class Certificates:
    def __init__(self, folder):
        self.folder, self.authority = folder, trustme.CA()
        self.server = self.authority.issue_cert("localhost", "127.0.0.1")
        self.client = self.authority.issue_cert("client.invalid")

    def config(self, client_verify=False, **changes):
        fields = {
            "server_key": self.server.private_key_pem.bytes().decode(),
            "server_cert": self.server.cert_chain_pems[0].bytes().decode(),
            "custom_ca": self.authority.cert_pem.bytes().decode(),
        }
        lines = [f"{name}: {json.dumps(text)}" for name, text in (fields | changes).items()]
        path = self.folder / "ssl.cfg"
        path.write_text("\n".join([*lines, f"client_verify: {str(client_verify).lower()}"]))
        return path

    def context(self, certificate=None):
        context = ssl.create_default_context()
        self.authority.configure_trust(context)
        if certificate:
            certificate.configure_cert(context)
        return context
