"""An HTTP proxy on loopback, in front of the test's own S3 server, that counts traffic and can inject faults."""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UNAVAILABLE = b"<Error><Code>ServiceUnavailable</Code><Message>Try again</Message></Error>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            fault = proxy.fault(self.command, self.path)
            proxy.requests.append((self.command, self.path, fault))
        if fault == "503":
            return self.reply(503, {"Content-Length": len(UNAVAILABLE)}, UNAVAILABLE)
        if fault == "reset":
            return self.reset()
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
        upstream.request(
            self.command, self.path, body, {k: v for k, v in self.headers.items() if k.lower() != "expect"}
        )
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        if fault == "lost reply":
            return self.reset()
        headers = {
            k.title(): v for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")
        }
        headers.setdefault("Content-Length", len(data))
        with proxy.lock:
            proxy.downloaded += len(data)
        self.close_connection = fault == "cut"
        return self.reply(response.status, headers, data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


@contextmanager
def proxied(s3, fault=lambda method, path: None):
    proxy = Proxy(("127.0.0.1", 0), Handler)
    proxy.upstream, proxy.fault, proxy.lock = s3.port, fault, threading.Lock()
    proxy.requests, proxy.downloaded = [], 0
    proxy.options = s3.options | {"endpoint_url": f"http://127.0.0.1:{proxy.server_port}"}
    threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield proxy
    finally:
        proxy.shutdown()
        proxy.server_close()
