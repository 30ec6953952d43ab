"""Serves one chat and one grammar with nothing but the runtime dependencies installed. CI runs it before the tests."""

import json
import re
import signal
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

DEADLINE_SECONDS = 900


def main():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(DEADLINE_SECONDS)
    command = ["make", "serve", "MODEL=HuggingFaceTB/SmolLM2-135M-Instruct", "FLAGS=--port 0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stdout if (found := re.match(r"Ready at (\S+)", line)))

            def chat(**fields):
                body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], **fields}
                request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
                return json.load(build_opener(ProxyHandler({})).open(request))["choices"][0]["message"]["content"]

            assert "Paris" in chat(temperature=0, max_tokens=20)
            assert chat(regex="Lyon|Nice") in ("Lyon", "Nice")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
