"""Judges and users for tests, and a server that plays both."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 7, "completion_tokens": 2}
calls = []  # of the functions here, in this process


def merit(messages):
    """From the agent's words alone. Few values, so that there are ties."""
    return sum(ord(char) for one in messages if one["role"] == "assistant" for char in one["content"]) % 5 - 2


def by_merit(task, conversations):
    calls.append((task, conversations))
    return [{"score": merit(one), "reason": f"<b>merit</b> {merit(one)}"} for one in conversations]


def prefers_the_first(task, conversations):
    return [-place for place in range(len(conversations))]


def fails_on_odd_tasks(task, conversations):
    calls.append((task, conversations))
    return [float("nan") if task["number"] % 2 else merit(one) for one in conversations]


def asks_twice(task, messages):
    return f"more {task['number']}" if len(messages) < 3 else None


def breaks_on_odd_tasks(task, messages):
    return {0: None}[task["number"] % 2]


def write_tasks(file, count=40):
    rows = ({"prompt": f"hello {n}", "persona": f"person {n}", "number": n} for n in range(count))
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(file)


def like_a_model(request):
    """A judge by `merit`, or a user who leaves at the second reply."""
    if not request["messages"][0]["content"].startswith("You judge"):
        return "go on" if len(request["messages"]) < 5 else "Thanks. [END]"
    opening, *lines = map(json.loads, request["messages"][1]["content"].splitlines())
    scores = {line["episode"]: merit(opening["opening"] + line["messages"]) + 2 for line in lines}
    return json.dumps({number: {"reason": "why", "score": score} for number, score in scores.items()})


class ChatServer(ThreadingHTTPServer):
    """`reply` gives a request's text, or a status."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests, self.reply = f"http://127.0.0.1:{self.server_port}/v1", [], like_a_model

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.reply(request)
        choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        body = {"error": "no"} if isinstance(reply, int) else {"choices": [choice], "usage": USAGE}
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *args):
        pass
