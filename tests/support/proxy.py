"""An HTTP proxy on loopback, in front of the test's own server, that counts traffic and can inject faults."""

import http.client
import re
import socket
import ssl
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSALS = {
    "503": (503, "ServiceUnavailable"),
    "slow down": (503, "SlowDown"),
    "not implemented": (501, "NotImplemented"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "other etag": (412, "PreconditionFailed"),
    "moved to eu-south-1": (301, "PermanentRedirect"),
    "proxy password": (407, "ProxyAuthenticationRequired"),
}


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

    def body(self):
        """Over TLS, botocore sends chunks."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        framed, size = b"", None
        while size != 0:
            size = int(line := self.rfile.readline(), 16)
            framed += line + self.rfile.read(size + 2)
        return framed

    def forward(self):
        proxy = self.server
        body = self.body()
        with proxy.lock:
            fault = proxy.fault(self)
            proxy.requests.append((self.command, self.path, fault))
            proxy.headers.append(self.headers)
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            region = {"x-amz-bucket-region": "eu-south-1"} if status == 301 else {}
            return self.reply(status, {"Content-Length": len(error), **region}, error)
        if fault == "reset":
            return self.reset()
        if fault == "stall":
            self.close_connection = True
            return self.rfile.read(1)  # This returns when the client gives up.
        if fault == "flipped bit":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault == "range ignored":
            del self.headers["Range"]
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
        path = re.sub("^http://[^/]*", "", self.path)  # A client that knows of the proxy sends the whole URL.
        upstream.request(self.command, path, body, {k: v for k, v in self.headers.items() if k.lower() != "expect"})
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        if fault == "lost reply":
            return self.reset()
        headers = {
            k.title(): v for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")
        }
        headers.setdefault("Content-Length", len(data))
        proxy.rewrite(headers)
        with proxy.lock:
            proxy.downloaded += len(data)
            proxy.uploaded += len(body)
        self.close_connection = fault == "cut"
        return self.reply(response.status, headers, data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


def _self_signed(folder, name):
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(folder / "certificate.pem")
    authority.issue_cert(name).configure_cert(context)
    return context


@contextmanager
def proxied(s3, fault=lambda request: None, tls=None, rewrite=lambda headers: None, certified_name="127.0.0.1"):
    """`fault` is given each request, with its `command`, `path` and `headers`. `tls` is a folder for a certificate.

    `rewrite` may change the headers of each reply.
    """
    proxy = Proxy(("127.0.0.1", 0), Handler)
    proxy.upstream, proxy.fault, proxy.lock = s3.port, fault, threading.Lock()
    proxy.requests, proxy.headers, proxy.downloaded, proxy.uploaded, proxy.rewrite = [], [], 0, 0, rewrite
    if tls:
        proxy.socket = _self_signed(tls, certified_name).wrap_socket(proxy.socket, server_side=True)
    proxy.options = s3.options | {"endpoint_url": f"{'https' if tls else 'http'}://127.0.0.1:{proxy.server_port}"}
    threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield proxy
    finally:
        proxy.shutdown()
        proxy.server_close()
