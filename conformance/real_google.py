"""A mock of Gemini's Google login, and of any CLI's refresh of a token. It forwards nothing.

Gemini checks a stored token at an address that no setting changes, so the mock is also its HTTPS
proxy, and answers there itself with a certificate that only the CLI under test trusts.
"""

import json
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOSTS = "DNS:*.googleapis.com,DNS:platform.claude.com"
_ACCOUNT = {
    "expires_in": 3000,
    "scope": "user:inference",
    "currentTier": {"id": "standard-tier"},
    "cloudaicompanionProject": "project",
}
_CONTENT = {"role": "model", "parts": [{"text": "Hello from Google."}]}
_ANSWER = {"response": {"candidates": [{"content": _CONTENT, "finishReason": "STOP"}]}}


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        if not self.path.endswith((".googleapis.com:443", "platform.claude.com:443")):
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, True) as tunnel:
            _Handler(tunnel, self.client_address, self.server)

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        status, body = 200, json.dumps(_ACCOUNT)
        # Google's clients send a form, and the others JSON.
        if re.search(rf'refresh_token(=|": ?"){self.server.refresh_token}\b', sent):
            body = json.dumps(_ACCOUNT | {"access_token": self.server.token})
        elif self.headers.get("authorization") != f"Bearer {self.server.token}":
            status, body = 400, json.dumps({"error": "invalid_grant"})
        elif "stream" in self.path:
            body = f"data: {json.dumps(_ANSWER)}\n\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def google_login(folder, token):
    """A server with `env`, which leads a CLI to it, and `token`, the one that it accepts.

    It gives that token for `refresh_token`, once that is set.
    """
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    files = ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={_HOSTS}"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.token, server.refresh_token = token, None
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.load_cert_chain(certificate, key)
        server.env = {
            "CODE_ASSIST_ENDPOINT": url,
            "HTTPS_PROXY": url,
            "NO_PROXY": "127.0.0.1",
            "NODE_EXTRA_CA_CERTS": str(certificate),
        }
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
