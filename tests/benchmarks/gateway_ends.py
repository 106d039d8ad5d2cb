"""The two ends of the gateway's benchmark: an API that streams to order, and its caller."""

import json
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["content-length"])))
        delta = {"type": "content_block_delta", "delta": {"text": "x" * order["size"]}}
        event = f"event: content_block_delta\ndata: {json.dumps(delta)}\n\n".encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for _ in range(order["events"]):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            if order["pause"]:
                time.sleep(order["pause"])
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass


def api():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Api)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()


def call(urls, token, rounds, order):
    messages = [{"role": "user", "content": "x" * 470}] * 100
    body = json.dumps(order | {"model": "claude-sonnet-5-5", "messages": messages}).encode()
    connections = [HTTPConnection(url.removeprefix("http://")) for url in urls]
    seconds = [[] for _ in urls]
    for _ in range(rounds):
        for connection, taken in zip(connections, seconds, strict=True):
            began = time.perf_counter()
            connection.request("POST", "/v1/messages", body, {"x-api-key": token})
            reply = connection.getresponse()
            size = len(reply.readline())
            taken.append(time.perf_counter() - began)
            while block := reply.read(2**16):
                size += len(block)
            assert reply.status == 200 and size > order["events"] * order["size"]
    print(json.dumps(seconds))


if __name__ == "__main__":
    api() if sys.argv[1] == "api" else call(*json.loads(sys.argv[2]))
