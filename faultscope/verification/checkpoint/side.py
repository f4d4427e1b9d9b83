"""A checkpoint in transformers, as a side. It computes in float32, with one layer in memory at a time.

No code that comes with a checkpoint is run.
"""

import contextlib
import functools
import inspect
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from faultscope.base.errors import FaultscopeError, InputError
from faultscope.layout.container.chat_template import Prompt, dates
from faultscope.verification.sides import Activations, Conversation, Stimulus
from faultscope.zoo.weights import StoredTensor

_OFFLINE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class _Tokenizer(NamedTuple):
    tokenizer: Any
    name: str

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False) if texts else {}
        return list(encoded.get("input_ids", []))


class CheckpointSide:
    name = "the checkpoint"

    def __init__(self, folder: Path, tensors: Mapping[str, StoredTensor], threads: int | None) -> None:
        self._folder, self._tensors, self._threads = folder, tensors, threads
        with self._in_transformers("read its configuration"):
            self._config = transformers.AutoConfig.from_pretrained(folder, **_OFFLINE)
        self.text_config: Any = self._config.get_text_config()
        with self._in_transformers("read its tokenizer"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **_OFFLINE)
        # Without its files, transformers makes a tokenizer of the special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder):
            raise InputError(f"{folder} has no tokenizer's files. Copy them in from the model's repository.")

    @contextlib.contextmanager
    def _in_transformers(self, job: str) -> Iterator[None]:
        """Keep transformers quiet, and turn whatever it raises about a checkpoint into an InputError."""
        logging: Any = transformers.utils.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (FaultscopeError, MemoryError):
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self._folder} needs code of its own, which verify never runs. It takes the "
                    f"architectures and tokenizers of transformers {transformers.__version__}."
                ) from error
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"{self._folder}: transformers can't {job}: {reason}") from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()

    def prompt(self, conversation: Conversation, template: str | None = None) -> Prompt:
        """In the checkpoint's template, unless another is given. It gets the dates that llama.cpp gives."""
        if not (template or self.tokenizer.chat_template):
            return Prompt(None, "it has no chat template")
        try:
            text = self.tokenizer.apply_chat_template(
                list(conversation.messages),
                tools=list(conversation.tools) or None,
                add_generation_prompt=conversation.opens_reply,
                chat_template=template,
                tokenize=False,
                **dates(datetime.now()),
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            return Prompt(None, f"its template raises '{error}'")
        return Prompt(text)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return (self._as_stored or self.by_class).tokenize(texts)

    @cached_property
    def _as_stored(self) -> _Tokenizer | None:
        """tokenizer.json is what the model was trained with. transformers' class may overrule it."""
        if not (self._folder / "tokenizer.json").is_file():
            return None
        with self._in_transformers("read tokenizer.json"):
            return _Tokenizer(
                transformers.TokenizersBackend.from_pretrained(self._folder, **_OFFLINE), self.name
            )

    @property
    def by_class(self) -> _Tokenizer:
        return _Tokenizer(self.tokenizer, f"transformers' {type(self.tokenizer).__name__}")

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._stored_tokenizer.get_vocab())

    @property
    def _stored_tokenizer(self) -> Any:
        return (self._as_stored or self.by_class).tokenizer

    def decode(self, token: int) -> str:
        return str(self._stored_tokenizer.decode([token], clean_up_tokenization_spaces=False))

    @property
    def markers(self) -> list[str]:
        """The texts of the tokens that are looked for before a text is split."""
        added, n_tokens = self._stored_tokenizer.added_tokens_decoder, self.text_config.vocab_size
        return [self.decode(token) for token in added if token < n_tokens]

    def merges(self) -> list[str]:
        """Spelt as in a GGUF. Empty unless the tokenizer is a BPE."""
        backend = getattr(self._stored_tokenizer, "backend_tokenizer", None)
        pairs = json.loads(backend.to_str())["model"].get("merges", []) if backend else []
        return [" ".join(pair) for pair in pairs]

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that it puts before every text."""
        framed = self.tokenizer("a", return_special_tokens_mask=True)
        added = framed["special_tokens_mask"]
        return list(framed["input_ids"][: added.index(0) if 0 in added else 0])

    @cached_property
    def ending(self) -> set[int]:
        """The tokens at which transformers stops generating."""
        settings = self.text_config
        if (self._folder / "generation_config.json").is_file():
            with self._in_transformers("read generation_config.json"):
                settings = transformers.GenerationConfig.from_pretrained(self._folder, local_files_only=True)
        ids = getattr(settings, "eos_token_id", None)
        return {token for token in (ids if isinstance(ids, list) else [ids]) if token is not None}

    def run(self, stimulus: Stimulus, fed: Activations | None = None) -> Activations:
        with self._in_transformers("compute it"), _using_threads(self._threads), torch.no_grad():
            return _StreamedModel(self._config, self._tensors).run(stimulus, fed)


@contextlib.contextmanager
def _using_threads(n_threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _weightless(_module: object, _name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)


class _StreamedModel:
    """transformers' own model and loader. A layer has its weights only while it runs."""

    def __init__(self, config: Any, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors
        # Buffers, such as rope's frequencies, are computed and not stored, so only parameters are left out.
        with torch.nn.modules.module.register_module_parameter_registration_hook(_weightless):
            self._model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            ).eval()
        self._loading = LoadStateDictConfig(
            dtype=torch.float32, weight_mapping=get_model_conversion_mapping(self._model)
        )
        n_layers = config.get_text_config().num_hidden_layers
        self._layers = next(
            module
            for module in self._model.get_decoder().modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == n_layers
        )

    def run(self, stimulus: Stimulus, fed: Activations | None) -> Activations:
        outputs: list[NDArray[np.float32]] = []

        def finish(layer: torch.nn.Module, _: object, result: Any) -> None:
            layer.to("meta")
            state = (result if isinstance(result, torch.Tensor) else result[0])[0].numpy()
            outputs.append(state.copy())
            if fed and len(outputs) <= len(fed.layers):
                given = fed.layers[len(outputs) - 1]
                state[-len(given) :] = given

        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(functools.partial(self._start, index))
            layer.register_forward_hook(finish)
        self._model.tie_weights(missing_keys=self._load(None))
        _require_loaded(self._model.get_input_embeddings(), "the embedding")
        _require_loaded(self._model.get_output_embeddings(), "the head")
        tokens = torch.tensor([stimulus.tokens])
        n_scored = len(stimulus.tokens) - stimulus.logits_from
        # Without a mask, transformers takes a jump in the positions for the start of another text.
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(tokens), "use_cache": False}
        if stimulus.positions:
            arguments["position_ids"] = torch.tensor([stimulus.positions])
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            arguments["logits_to_keep"] = n_scored
        return Activations(outputs, self._model(tokens, **arguments).logits[0, -n_scored:].numpy())

    def _start(self, index: int, layer: torch.nn.Module, _: object) -> None:
        self._load(index)
        _require_loaded(layer, f"layer {index}")

    def _load(self, layer: int | None) -> set[str]:
        """Load one layer's tensors, or those outside the layers. Returns the other parameters' names."""
        tensors = {name: _as_torch(tensor) for name, tensor in self._tensors.items() if tensor.layer == layer}
        report, _ = convert_and_load_state_dict_in_model(self._model, tensors, self._loading)
        return set(report.missing_keys)


def _as_torch(tensor: StoredTensor) -> torch.Tensor:
    dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[tensor.dtype]
    return torch.from_numpy(tensor.mapped()).view(dtype)


def _require_loaded(module: torch.nn.Module, place: str) -> None:
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise InputError(
                f"The checkpoint has no tensor that fits `{name}` of {place}, which its config.json "
                "calls for. Save or download it again."
            )
