"""llama-server and Ollama on loopback, backed by the real llama.cpp with its own copy of a model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import jinja2
import numpy as np
from scipy.special import log_softmax

from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        site, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        site.requests.append((path, body, self.headers))
        if site.key and self.headers.get("Authorization") != f"Bearer {site.key}":
            status, answer = 401, {"error": {"message": "Invalid API Key"}}
        elif path in site.canned:
            status, answer = site.canned[path]
        elif handle := getattr(site, "on" + path.replace("/", "_").replace("-", "_"), None):
            status, answer = handle(body)
        else:
            status, answer = 404, {"error": "not found"}
        if status is None:
            site.released.wait()
            return
        data = json.dumps(answer).replace("NaN,", "null,").encode()
        self.send_response(status)
        self.send_header("Location", str(answer) if status == 307 else "")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST


class _ModelServer(ThreadingHTTPServer):
    """`canned` holds a status and an answer for any path. A status of None never answers."""

    def __init__(self, path, *, template=None, key=None, **settings):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", key
        self.requests, self.canned, self.released = [], {}, threading.Event()
        self.model = LoadedModel([path], Settings(threads=1, **{"flash_attention": True, **settings}))
        self._context, self._decoding = Context(self.model, 256), threading.Lock()
        reader = gguf.GGUFReader(path)
        own = reader.get_field("tokenizer.chat_template")
        self.template = template or (own.contents() if own else "")
        self.sha256 = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        self.meta = {
            "n_params": sum(int(tensor.n_elements) for tensor in reader.tensors),
            "size": sum(int(tensor.n_bytes) for tensor in reader.tensors),
            "n_vocab": self.model.vocabulary_size,
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def likeliest(self, prompt, count):
        tokens = self.model.tokenize(prompt, special=True)
        with self._decoding, np.errstate(all="ignore"):
            self._context.clear()
            logprobs = log_softmax(self._context.decode(tokens, logits_from=len(tokens) - 1)[0])
        return [
            {"id": token, "logprob": float(logprobs[token]), "token": self.model.detokenize([token])}
            for token in np.argsort(-logprobs)[:count].tolist()
        ]

    def rendered(self, body):
        return jinja2.Template(self.template).render(messages=body["messages"], add_generation_prompt=True)

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
        self._context.close()
        self.model.close()


class MockLlamaServer(_ModelServer):
    def on_props(self, _):
        return 200, {"default_generation_settings": {}, "chat_template": self.template, "build_info": "b1"}

    def on_slots(self, _):
        return 200, [{"is_processing": False}]

    def on_v1_models(self, _):
        return 200, {"data": [{"id": "model.gguf", "meta": self.meta}]}

    def on_apply_template(self, body):
        return 200, {"prompt": self.rendered(body)}

    def on_tokenize(self, body):
        return 200, {"tokens": self.model.tokenize(body["content"], special=True)[1:]}

    def on_completion(self, body):
        likeliest = self.likeliest(body["prompt"], body["n_probs"])
        return 200, {"completion_probabilities": [{"top_logprobs": likeliest}]}


class MockOllama(_ModelServer):
    """It has its model as `bird:latest`, loaded with a context of 777, and another that it never runs."""

    loaded = ("bird:latest",)

    def on_api_version(self, _):
        return 200, {"version": "0.24.0"}

    def on_api_tags(self, _):
        return 200, {"models": [{"name": "fish:latest"}, {"name": "bird:latest"}]}

    def on_api_ps(self, _):
        return 200, {"models": [{"name": name, "context_length": 777} for name in self.loaded]}

    def on_api_show(self, body):
        sha256 = self.sha256 if body["model"] == "bird:latest" else "0" * 64
        return 200, {"modelfile": f"# FROM x\nFROM /store/blobs/sha256-{sha256}\n", "template": "{{ .Go }}"}

    def on_api_chat(self, body):
        return 200, {"_debug_info": {"rendered_template": self.rendered(body)}}

    def on_api_generate(self, body):
        assert body["model"] == "bird:latest"
        likeliest = self.likeliest(body["prompt"], body["top_logprobs"])
        first = likeliest[0]
        if np.isnan(first["logprob"]):
            return 500, {"error": "failed to encode response: json: unsupported value: NaN"}
        if self.model.ends_generation(first["id"]) or "\ufffd" in first["token"]:
            return 200, {"response": ""}
        count = {"prompt_eval_count": len(self.model.tokenize(body["prompt"]))}
        return 200, {"response": first["token"], "logprobs": [{"top_logprobs": likeliest}], **count}
