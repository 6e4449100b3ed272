"""Writing a GPT-2 or a SmolLM2 as a GGUF file. Any other model needs llama.cpp's own converter."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import llama_cpp
import numpy as np

from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, Tokenizer, load_model

ARCHITECTURES = {"gpt2": (gguf.MODEL_ARCH.GPT2, "gpt-2"), "llama": (gguf.MODEL_ARCH.LLAMA, "smollm")}


def _add_sizes(writer: gguf.GGUFWriter, model: Model) -> None:
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, splitter: str) -> None:
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id_ in special else gguf.TokenType.NORMAL for id_ in ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _arranged(model: Model, name: str, weight: np.ndarray) -> np.ndarray:
    """GPT-2 keeps its matrices transposed, and llama.cpp pairs the rotary dimensions in another order."""
    if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
        return weight.T
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        half = model.config.head_dim // 2
        return weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    return weight


def write_f16(name: str, path: Path) -> Path:
    model, tokenizer = load_model(name)
    if model.config.model_type not in ARCHITECTURES:
        raise TipGuardError(f"The benchmark can write GGUF files only for GPT-2 and SmolLM2, not for {name}.")
    architecture, splitter = ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_string("general.source.huggingface.repository", name)
    _add_sizes(writer, model)
    _add_tokenizer(writer, tokenizer, splitter)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight = _arranged(model, key, parameter.numpy(force=True))
        dtype = np.float16 if weight.ndim == 2 and "wpe" not in key else np.float32
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), np.ascontiguousarray(weight, dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(f16: Path, path: Path, kind: str) -> Path:
    """`kind` is one of llama.cpp's names, such as q8_0 or q4_k_m."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if llama_cpp.llama_model_quantize(bytes(f16), bytes(path), settings):
        raise RuntimeError(f"llama.cpp could not quantise {f16} to {kind}.")
    return path


def write_gguf(name: str, path: Path, kind: str) -> Path:
    if kind == "f16":
        return write_f16(name, path)
    with TemporaryDirectory() as folder:
        return quantise(write_f16(name, Path(folder, "f16.gguf")), path, kind)
